#include <set>

#include "loader/patterns.hpp"

using namespace ringloader;
using namespace ringloader::test;

TEST_CASE("the same workers serve every epoch, each with a seed of its own") {
  Loader loader(kPatterns({}), options_for(GENERATE(from_range(start_methods()))));
  std::set<std::pair<ipc::ProcessId, std::uint64_t>> workers;
  for (int epoch = 0; epoch < 3; ++epoch) {
    CHECK(runs_true(loader, 20));
    begin(loader, 2);
    for (const Pattern& batch : {take(loader), take(loader)}) {
      workers.emplace(batch.worker, batch.seed);
    }
  }
  REQUIRE(workers.size() == 2);
  CHECK(workers.begin()->second != workers.rbegin()->second);
}

TEST_CASE("batches that are kept stay intact, and outlive their loader") {
  std::vector<Pattern> kept;
  {
    Loader loader(kPatterns({.size = 1'000'000, .ragged = true}),
                  options_for(GENERATE(from_range(start_methods()))));
    begin(loader, 200);
    while (auto batch = loader.next()) kept.push_back(batch->read<Pattern>());
    CHECK(runs_true(loader, 50));
  }
  CHECK(kept.size() == 200);
  CHECK(std::ranges::all_of(kept, [](const Pattern& batch) { return is_intact(batch); }));
  kept.clear();
  CHECK(engine::plain_pool().usage().in_use == 0);
}

TEST_CASE("a worker that keeps a batch's memory cannot change the batch") {
  Loader loader(kPatterns({.keeps_last = true}), options_for(start_methods().front()));
  std::vector<Pattern> kept;
  begin(loader, 40);
  while (auto batch = loader.next()) kept.push_back(batch->read<Pattern>());
  CHECK(std::ranges::all_of(kept, [](const Pattern& batch) { return is_intact(batch); }));
  kept.clear();
  CHECK(engine::plain_pool().usage().in_use < 300'000);
}

TEST_CASE("no batch of an abandoned epoch leaks into the next") {
  Loader loader(kPatterns({}), options_for(start_methods().front()));
  for (std::int64_t first = 0; first < 10'000; first += 100) {
    begin(loader, 50, first);
    REQUIRE(take(loader).index == first);
  }
}

TEST_CASE("more batches can be in flight than a ring holds") {
  Loader::Options options = options_for(start_methods().front());
  options.max_jobs = 500;
  Loader loader(kPatterns({.size = 100}), options);
  CHECK(runs_true(loader, 1200));
}

TEST_CASE("out of order, every batch still comes once") {
  Loader::Options options = options_for(start_methods().front());
  options.in_order = false;
  Loader loader(kPatterns({.ragged = true}), options);
  std::multiset<std::int64_t> seen;
  begin(loader, 100);
  while (auto batch = loader.next()) seen.insert(batch->read<Pattern>().index);
  CHECK(seen.size() == 100);
  CHECK(std::set(seen.begin(), seen.end()).size() == 100);
}

TEST_CASE("with a seed for each batch, the number of workers does not matter") {
  const auto seeds_with = [](std::size_t workers) {
    Loader::Options options = options_for(start_methods().front());
    options.workers = workers;
    options.seed_per_batch = true;
    Loader loader(kPatterns({}), options);
    std::vector<std::uint64_t> seeds;
    for (int epoch = 0; epoch < 2; ++epoch) {
      begin(loader, 10);
      while (auto batch = loader.next()) seeds.push_back(batch->read<Pattern>().seed);
    }
    return seeds;
  };
  const auto seeds = seeds_with(1);
  CHECK(seeds == seeds_with(3));
  CHECK(std::set(seeds.begin(), seeds.end()).size() == 20);
}

TEST_CASE("a loader runs more than 64 workers") {
  Loader::Options options = options_for(start_methods().front());
  options.workers = 66;
  Loader loader(kPatterns({.size = 100}), options);
  CHECK(runs_true(loader, 200));
}

TEST_CASE("spawning without a factory is refused") {
  CHECK_THROWS_WITH(Loader(Recipe{}, options_for(StartMethod::kSpawn)),
                    ContainsSubstring("DatasetFactory"));
}
