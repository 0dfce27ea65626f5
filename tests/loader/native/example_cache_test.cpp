#include "ringloader/native/example_cache.hpp"

#include <random>

#include "support/support.hpp"

using namespace ringloader;
using namespace ringloader::test;
using detail::ExampleCache;

namespace {

int cache_warnings = 0;

// Example `index` is `index + offset`. The offset grows by `drift` with each load.
struct Offsets : ExampleCache::Entry {
  void load() override {
    ++loads;
    value = index + (offset += drift);
    draws += draws_per_load;
    if (index == odd_one) value += odd_offset();
  }
  void write(Writer& writer) override { writer.write(value); }
  engine::Bytes values_of(engine::Payload example) override { return example.body; }
  std::uint64_t random_state() override { return draws; }

  // The sum of all the examples.
  std::uint64_t epoch(const ExampleCache& cache) {
    std::uint64_t sum = 0;
    for (index = 0; index < 100; ++index) {
      sum += Reader(cache.get(index, *this).value()).read<std::uint64_t>();
    }
    return sum;
  }

  std::uint64_t index = 0, value = 0, offset = 0, drift = 0;
  std::uint64_t loads = 0, draws = 0, draws_per_load = 0;
  std::uint64_t odd_one = 100;
  std::function<int()> odd_offset;
};

ExampleCache::Options hundred_examples(std::filesystem::path directory = {}, std::string key = {}) {
  cache_warnings = 0;
  return {.length = 100,
          .directory = std::move(directory),
          .key = std::move(key),
          .warn = [](const std::string& /*text*/) { ++cache_warnings; }};
}

}  // namespace

TEST_CASE("a cache refuses examples that do not repeat, until it is cleared or told not to check") {
  ExampleCache::Options options = hundred_examples();
  const ExampleCache cache(options);
  Offsets examples;
  examples.drift = 1;
  CHECK_THROWS_AS(examples.epoch(cache), RandomExamples);
  examples.drift = examples.offset = 0;
  CHECK_THROWS_AS(examples.epoch(cache), RandomExamples);
  cache.clear();
  CHECK(examples.epoch(cache) == 4950);

  options.check = false;
  const ExampleCache unchecked(options);
  examples.drift = 1;
  const std::uint64_t frozen = examples.epoch(unchecked);
  CHECK(examples.epoch(unchecked) == frozen);
}

TEST_CASE("an example that draws is not stored, even if it comes out the same twice") {
  const ExampleCache cache(hundred_examples());
  Offsets examples;
  examples.draws_per_load = 1;
  CHECK(examples.epoch(cache) == 4950);
  CHECK((cache.info().samples == 0 && cache_warnings == 1));
}

#ifdef __GLIBC__
TEST_CASE("a late example that draws from rand() is refused, and the look changes no draw") {
  const ExampleCache cache(hundred_examples());
  Offsets examples;
  examples.odd_one = 50;
  std::vector<int> drawn;
  examples.odd_offset = [&] { return drawn.emplace_back(std::rand()); };
  std::srand(7);
  CHECK_THROWS_AS(examples.epoch(cache), RandomExamples);
  std::srand(7);
  CHECK(drawn == std::vector{std::rand(), std::rand()});
}
#endif

TEST_CASE("spot checks come to any example, also in a fixed order") {
  const ExampleCache cache(hundred_examples());
  Offsets examples;
  examples.epoch(cache);
  examples.odd_one = 50;
  examples.odd_offset = [] { return 1; };
  for (int epoch = 0; epoch < 1000 && cache_warnings == 0; ++epoch) examples.epoch(cache);
  CHECK(examples.epoch(cache) == 4951);
}

TEST_CASE("a spot check drops the records of a dataset that has changed") {
  const ExampleCache cache(hundred_examples());
  Offsets examples;
  examples.epoch(cache);
  examples.offset = 1;
  examples.epoch(cache);
  CHECK(examples.epoch(cache) == 5050);
  CHECK(cache_warnings == 1);
}

TEST_CASE("a directory serves a later run with the same key, unless its examples differ") {
  const auto directory = std::filesystem::temp_directory_path() /
                         ("ringloader-examples-" + std::to_string(std::random_device()()));
  CHECK_THROWS_WITH(ExampleCache(hundred_examples(directory)), ContainsSubstring("key"));
  const auto loads_of_run = [&](const std::string& key, std::uint64_t offset) {
    Offsets examples;
    examples.offset = offset;
    const ExampleCache cache(hundred_examples(directory, key));
    CHECK(examples.epoch(cache) == 4950 + (100 * offset));
    CHECK(cache.info().samples == 100);
    return examples.loads;
  };
  CHECK(loads_of_run("one", 0) >= 100);
  CHECK(loads_of_run("one", 0) < 12);
  CHECK(loads_of_run("two", 5) >= 100);
  CHECK(cache_warnings == 0);
  CHECK(loads_of_run("one", 7) >= 100);
  CHECK(cache_warnings == 1);
  std::filesystem::remove_all(directory);
}
