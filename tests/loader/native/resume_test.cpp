#include <set>
#include <sstream>

#include "loader/patterns.hpp"

using namespace ringloader;
using namespace ringloader::test;

namespace {

using Indices = std::vector<std::size_t>;
using Seeded = std::pair<Indices, std::uint64_t>;

// A batch is its good indices, and its seed. Indices that end in 7 or 8 are bad.
struct PickySource : Source {
  void seed(std::uint64_t seed) override { last_seed = seed; }

  bool load(Reader& request, Writer& batch) override {
    const auto load_one = [](std::size_t index) {
      if (index % 10 == 7 || index % 10 == 8) throw std::domain_error("unlucky");
      return index;
    };
    Indices good;
    samples().each(request.read<Indices>(), load_one, [&](auto index) { good.push_back(index); });
    batch.write(Seeded{good, last_seed});
    return true;
  }

  std::uint64_t last_seed = 0;
};

const SourceFactory<> kPicky("picky", [] { return std::make_unique<PickySource>(); });

Loader::Options seeded_with(std::size_t workers) {
  Loader::Options options = options_for(start_methods().front());
  options.workers = workers;
  options.seed_per_batch = true;
  options.warn = [](const std::string& /*text*/) {};
  return options;
}

Loader::Sampler listing(std::vector<Indices> requests, std::size_t first = 0) {
  return [requests = std::move(requests), next = first](Writer& request) mutable {
    if (next >= requests.size()) return false;
    request.write(requests[next++]);
    return true;
  };
}

Loader::Sampler tens(std::size_t count, std::size_t first = 0) {
  std::vector<Indices> requests(count);
  for (std::size_t at = 0; at < count; ++at) requests[at] = {10 * at};
  return listing(requests, first);
}

std::vector<Seeded> rest_of(Loader& loader) {
  std::vector<Seeded> batches;
  while (auto batch = loader.next()) batches.push_back(batch->read<Seeded>());
  return batches;
}

}  // namespace

TEST_CASE("a position gives the batches that were due, with any number of workers") {
  Loader first(kPicky(), seeded_with(GENERATE(0, 3)));
  first.begin_epoch(tens(12));
  first.begin_epoch(tens(12));
  for (int taken = GENERATE(0, 5, 12); taken > 0; --taken) first.next();
  const LoaderPosition position = first.position();
  CHECK(Loader::replay(tens(12), position));
  CHECK(Loader::replay(tens(12, 1), position) == (position.requests == 0));

  Loader::Options options = seeded_with(GENERATE(0, 1));
  options.seed = 99;
  Loader second(kPicky(), options);
  second.resume(position);
  CHECK(second.position().pending == position.pending);
  CHECK_THROWS_WITH(second.next(), ContainsSubstring("begin again"));
  second.begin_epoch(tens(12, position.requests), [] { FAIL("a resumed sampler was reset"); });
  CHECK(rest_of(second) == rest_of(first));
  first.begin_epoch(tens(12));
  second.begin_epoch(tens(12));
  CHECK(rest_of(second) == rest_of(first));
}

TEST_CASE("batches that others have passed keep their seeds in a resumed epoch") {
  Loader first(kPicky(), seeded_with(3));
  first.begin_epoch(tens(8));
  LoaderPosition position = first.position();
  std::vector<Seeded> due = rest_of(first);
  for (const int passed : {4, 1}) {
    REQUIRE(position.pending.erase(passed) == 1);
    due.erase(due.begin() + passed);
  }
  Loader second(kPicky(), seeded_with(GENERATE(0, 1)));
  second.resume(position);
  second.begin_epoch(tens(8, position.requests));
  CHECK(second.position().pending == position.pending);
  CHECK(rest_of(second) == due);

  position.requests = 2;
  CHECK_THROWS_AS(second.resume(position), std::invalid_argument);
}

TEST_CASE("bad samples are left out up to the limit of each epoch, and never a whole batch") {
  Loader::Options options = seeded_with(GENERATE(0, 2));
  options.max_bad_samples = 2;
  std::vector<std::string> warnings;
  options.warn = [&](const std::string& text) { warnings.push_back(text); };
  Loader loader(kPicky(), options);
  for (int epoch = 0; epoch < 2; ++epoch) {
    loader.begin_epoch(listing({{6, 7}, {7, 9}, {7, 8}, {17, 1}, {2, 27}, {3}}));
    const auto next = [&] { return loader.next().value().read<Seeded>().first; };
    CHECK(next() == Indices{6});
    CHECK(next() == Indices{9});
    CHECK_THROWS_WITH(next(),
                      ContainsSubstring(options.workers > 0 ? "no good sample" : "unlucky"));
    CHECK(next() == Indices{1});
    CHECK_THROWS_WITH(next(), ContainsSubstring(options.workers > 0 ? "index 27" : "unlucky"));
    CHECK(next() == Indices{3});
  }
  REQUIRE(warnings.size() == 4);
  CHECK_THAT(warnings[1], ContainsSubstring("index 17") && ContainsSubstring("unlucky"));
  CHECK(loader.stats().bad_samples.at(3).key == "17");
}

TEST_CASE("a worker's error names its sample, and with no workers it keeps its type") {
  Loader loader(kPicky(), seeded_with(1));
  loader.begin_epoch(listing({{6, 7, 9}}));
  CHECK_THROWS_WITH(loader.next(), ContainsSubstring("unlucky") && ContainsSubstring("index 7."));
  Loader local(kPicky(), seeded_with(0));
  local.begin_epoch(listing({{6, 7, 9}}));
  CHECK_THROWS_AS(local.next(), std::domain_error);
}

TEST_CASE("a guess at the next epoch changes no batch, and three wrong ones end the guessing") {
  Loader::Options options = seeded_with(2);
  options.in_turn = GENERATE(false, true);
  options.has_fixed_inputs = true;
  int warnings = 0;
  options.warn = [&](const std::string& /*text*/) { ++warnings; };
  Loader plain(kPicky(), seeded_with(0));
  Loader ahead(kPicky(), options);
  for (const std::size_t error : {0, 1, 0, 1, 1, 1, 0, 0}) {
    plain.begin_epoch(tens(9));
    ahead.begin_epoch(tens(9), {}, tens(9, error));
    CHECK(rest_of(ahead) == rest_of(plain));
  }
  CHECK(ahead.stats().prefetch_hits == 2);
  CHECK(ahead.stats().prefetch_misses == 4);
  CHECK(warnings == 1);
}

TEST_CASE("statistics count every epoch, outlast the workers, and print with their verdict") {
  Loader loader(kPicky(), seeded_with(GENERATE(0, 2)));
  CHECK_THAT(loader.stats().verdict, ContainsSubstring("No batch"));
  for (int epoch = 0; epoch < 2; ++epoch) {
    loader.begin_epoch(tens(10));
    rest_of(loader);
  }
  loader.join();
  const LoaderStats stats = loader.stats();
  CHECK((stats.batches == 20 && stats.epochs == 2 && stats.wait_seconds > 0));
  CHECK_THAT(stats.slowest.at(0).keys, ContainsSubstring("0]"));
  std::ostringstream text;
  text << stats;
  CHECK_THAT(text.str(), ContainsSubstring("20") && ContainsSubstring(stats.verdict));
}
