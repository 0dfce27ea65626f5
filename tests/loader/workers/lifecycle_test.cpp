#include "ringloader/workers/parent/lifecycle.hpp"

#include <set>

#include "ringloader/supervisor/seeds.hpp"
#include "support/support.hpp"

namespace ringloader::engine {
namespace {

// A worker that has served one job, and has been told to drop it.
Lifecycle parked() {
  Lifecycle life;
  life.sent(Start{});
  life.answered(Start{}, 1, Status::kDone);
  life.sent(Release{true});
  life.park(test::patiently());
  return life;
}

}  // namespace

TEST_CASE("an idle worker has a deadline until it has dropped its job") {
  Lifecycle life = parked();
  CHECK(life.deadline() != ipc::kNever);
  life.answered(Release{true}, 1, Status::kDone);
  CHECK(life.deadline() == ipc::kNever);
  CHECK(life.claim());
  CHECK_FALSE(life.claim());
}

TEST_CASE("an idle worker that says that it leaves is stopped, and its exit is no fault") {
  Lifecycle life = parked();
  life.answered(Release{true}, 1, Status::kLeaving);
  CHECK_FALSE(life.claim());
  CHECK(life.exit() == Lifecycle::Exit::kFinished);
}

TEST_CASE("a worker that is claimed and then says that it leaves is stopped") {
  Lifecycle life = parked();
  life.claim();
  life.answered(Release{true}, 1, Status::kLeaving);
  CHECK(life.state() == Lifecycle::State::kStopping);
}

TEST_CASE("a reused worker that does not take up its job is restarted, under a deadline") {
  Lifecycle life = parked();
  life.answered(Release{true}, 1, Status::kDone);
  life.claim();
  life.sent(Start{});
  CHECK(life.exit() == Lifecycle::Exit::kNeedsRestart);
  const bool refuses = GENERATE(false, true);
  life.answered(Start{}, 2, refuses ? Status::kLeaving : Status::kDone);
  CHECK((life.deadline() != ipc::kNever) == refuses);
  CHECK(life.exit() == (refuses ? Lifecycle::Exit::kNeedsRestart : Lifecycle::Exit::kCrashed));
}

TEST_CASE("a worker that was started ahead of its first job may refuse that one too") {
  Lifecycle life;
  life.park(test::patiently());
  CHECK(life.deadline() == ipc::kNever);
  life.claim();
  life.sent(Start{});
  life.answered(Start{}, 1, Status::kLeaving);
  CHECK(life.exit() == Lifecycle::Exit::kNeedsRestart);
}

TEST_CASE("no two generations share a base seed") {
  SeedPlan plan;
  std::set<std::uint64_t> seeds{7};
  for (std::uint64_t step = 1; step <= 100; ++step)
    seeds.insert({plan.renew(7), plan.resume(7, step)});
  CHECK(seeds.size() == 201);
}

TEST_CASE("a batch's keys count for its seed only where there are several ranks") {
  const Bytes one{std::byte{1}};
  const Bytes other{std::byte{2}};
  const bool several_ranks = GENERATE(false, true);
  const BatchSeeds seeds = SeedPlan().begin_epoch(7, several_ranks);
  CHECK((seeds.of(0, one) != seeds.of(0, other)) == several_ranks);
  CHECK(seeds.of(0, one) != seeds.of(1, one));
}

}  // namespace ringloader::engine
