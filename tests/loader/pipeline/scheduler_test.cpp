#include "ringloader/pipeline/scheduler.hpp"

#include "ringloader/supervisor/seeds.hpp"
#include "support/support.hpp"

using namespace ringloader::engine;
using Workers = std::vector<std::size_t>;

namespace {

// Spends every credit, and returns the workers that are given a batch.
Workers fill(Scheduler& scheduler) {
  while (scheduler.take_credit()) scheduler.add(std::make_shared<const Bytes>());
  Workers workers;
  while (const auto assignment = scheduler.assign()) workers.push_back(assignment->worker);
  return workers;
}

Scheduler begun(Scheduler::Options options) {
  Scheduler scheduler(options);
  scheduler.begin_epoch();
  return scheduler;
}

}  // namespace

TEST_CASE("batch k goes to worker k modulo their number, and comes out in its place") {
  Scheduler scheduler = begun({.workers = 3, .window = 4});
  CHECK(fill(scheduler) == Workers{0, 1, 2, 0});
  scheduler.complete(1, {.batch = Fetch{0, 1}});
  CHECK_FALSE(scheduler.deliver());
  CHECK(scheduler.awaited() == 0U);
  scheduler.complete(0, {.batch = Fetch{0, 0}});
  CHECK(scheduler.deliver().value().result.batch->number == 0);
  CHECK(scheduler.deliver().value().result.batch->number == 1);
  CHECK(fill(scheduler) == Workers{1, 2});
}

TEST_CASE(
    "out of order, a batch comes out when it arrives and its successor goes where there is room") {
  Scheduler scheduler = begun({.workers = 2, .window = 2, .in_order = false});
  CHECK(fill(scheduler) == Workers{0, 1});
  scheduler.complete(1, {.batch = Fetch{0, 1}});
  CHECK(scheduler.deliver().value().result.batch->number == 1);
  CHECK(fill(scheduler) == Workers{1});
}

TEST_CASE("where any worker will do, none is queued behind a slow one") {
  Scheduler scheduler = begun({.workers = 2, .window = 4, .any_worker = true});
  CHECK(fill(scheduler) == Workers{0, 1});
  for (const std::uint64_t number : {1, 2}) {
    scheduler.complete(1, {.batch = Fetch{0, number}});
    CHECK(fill(scheduler) == Workers{1});
  }
  CHECK_FALSE(scheduler.deliver());
}

TEST_CASE("an exhausted worker leaves the rotation, and the last one ends the epoch") {
  Scheduler scheduler = begun({.workers = 2, .window = 2});
  fill(scheduler);
  scheduler.complete(0, {.batch = Fetch{0, 0}, .status = Status::kExhausted});
  CHECK(fill(scheduler) == Workers{1});
  scheduler.complete(1, {.batch = Fetch{0, 1}, .status = Status::kExhausted});
  scheduler.complete(1, {.batch = Fetch{0, 2}, .status = Status::kExhausted});
  CHECK(fill(scheduler).empty());
  while (const auto end = scheduler.deliver()) CHECK(end->result.status == Status::kExhausted);
  CHECK(scheduler.finished());
}

TEST_CASE("a worker's unfinished batches are known, for its successor") {
  Scheduler scheduler = begun({.workers = 2, .window = 6});
  fill(scheduler);
  scheduler.complete(1, {.batch = Fetch{0, 1}});
  const auto left = scheduler.unfinished(1);
  REQUIRE(left.size() == 2);
  CHECK(left[0].number == 3);
  CHECK(left[1].number == 5);
}

TEST_CASE("derived seeds are SplitMix64's published sequence, halved") {
  CHECK(derive_seed(1234567, 0) == 6457827717110365317ULL / 2);
  CHECK(derive_seed(1234567, 1) == 3203168211198807973ULL / 2);
}
