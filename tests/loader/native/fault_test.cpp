#include <cstdlib>
#include <set>

#include "loader/patterns.hpp"
#include "ringloader/ipc/segment.hpp"

using namespace ringloader;
using namespace ringloader::test;

namespace {

// Shows its workers' ids in the segment, and waits to be killed while one of them hangs.
const Role kParent("parent", [](ipc::InheritedHandle inherited) {
  const ipc::Mapping memory(ipc::Segment(std::move(inherited.handle), 4096));
  auto* ids = reinterpret_cast<std::atomic<ipc::ProcessId>*>(memory.data());
  Loader loader(kPatterns({.mishap = Mishap::kHang, .victim = 2}),
                options_for(start_methods().front()));
  begin(loader, 4);
  ids[0] = take(loader).worker;
  ids[1] = take(loader).worker;
  return loader.next() ? 1 : 2;
});

Loader::Options surviving(StartMethod method, std::size_t& restarts) {
  Loader::Options options = options_for(method);
  options.seed_per_batch = true;
  options.max_worker_restarts = 5;
  options.warn = [&restarts](const std::string&) { ++restarts; };
  return options;
}

// The pool's chunks come and go, with one handle each on Linux and two on Windows.
std::size_t handles_beside_chunks() {
  return open_handles() - (engine::plain_pool().usage().chunks * (ipc::Child::can_fork() ? 1 : 2));
}

}  // namespace

TEST_CASE("an exception arrives in its batch's place, and the epoch goes on") {
  Loader loader(kPatterns({.mishap = Mishap::kThrow, .step = Step::kHalfWritten, .victim = 1}),
                options_for(GENERATE(from_range(start_methods()))));
  begin(loader, 3);
  CHECK(take(loader).index == 0);
  CHECK_THROWS_WITH(loader.next(), "bad sample");
  CHECK(take(loader).index == 2);
}

TEST_CASE("a crash names the worker and its samples, and the next epoch has new workers") {
  Loader loader(kPatterns({.mishap = Mishap::kCrash, .victim = 5}),
                options_for(GENERATE(from_range(start_methods()))));
  CHECK_THROWS_WITH(runs_true(loader, 8),
                    ContainsSubstring("worker 1 (pid ") && ContainsSubstring("samples [5]") &&
                        (ContainsSubstring("SIGSEGV") || ContainsSubstring("access violation")));
  CHECK_THROWS_AS(loader.next(), WorkerDied);
  CHECK(runs_true(loader, 4));
}

TEST_CASE("a time-out names the worker, and a stuck worker does not outlive its loader") {
  ipc::ProcessId stuck = 0;
  {
    Loader::Options options = options_for(start_methods().front());
    options.timeout = 200ms;
    Loader loader(kPatterns({.mishap = Mishap::kHang, .victim = 2}), options);
    begin(loader, 4);
    for (int taken = 0; taken < 2;) {
      try {
        const Pattern batch = take(loader);
        if (taken++ == 0) stuck = batch.worker;
      } catch (const TimedOut&) {  // Starting may take that long too.
        continue;
      }
    }
    CHECK_THROWS_WITH(loader.next(), ContainsSubstring("timed out after 0.2 seconds") &&
                                         ContainsSubstring(std::to_string(stuck)));
  }
  CHECK_FALSE(is_running(stuck));
}

TEST_CASE("workers end when their parent is killed") {
  const ipc::Segment segment = ipc::Segment::create(4096);
  const ipc::Mapping memory(segment);
  const auto* ids = reinterpret_cast<const std::atomic<ipc::ProcessId>*>(memory.data());
  ipc::Child parent = kParent.start(segment.handle());
  REQUIRE(eventually([&] { return ids[1] != 0; }));
  kill_process(parent.id());
  parent.reap();
  CHECK(eventually([&] { return !is_running(ids[0]) && !is_running(ids[1]); }));
}

TEST_CASE("a kill at any step loses nothing and tears nothing") {
  const auto method = GENERATE(from_range(start_methods()));
  const auto step = GENERATE(Step::kStart, Step::kBeginEpoch, Step::kBeforeClaim, Step::kAfterClaim,
                             Step::kHalfWritten, Step::kPacked);
  const std::int64_t victim = GENERATE(0, 9);  // The first batch has to ask for room.
  const Once once;
  std::size_t restarts = 0;
  {
    Loader loader(
        kPatterns({.mishap = Mishap::kKill, .step = step, .victim = victim, .once = once.path}),
        surviving(method, restarts));
    CHECK(runs_true(loader, 20));
    CHECK(restarts == 1);
  }
  CHECK(engine::plain_pool().usage().in_use == 0);
}

TEST_CASE("a restart that fails ends the epoch, and the next has new workers") {
  const Once once;
  Loader::Options options = options_for(start_methods().front());
  options.max_worker_restarts = 1;
  options.warn = [](const std::string&) { throw std::runtime_error("warnings are errors"); };
  Loader loader(kPatterns({.mishap = Mishap::kKill, .victim = 3, .once = once.path}), options);
  CHECK_THROWS_WITH(runs_true(loader, 8), "warnings are errors");
  CHECK(runs_true(loader, 8));
}

TEST_CASE("a batch that keeps killing workers raises") {
  std::size_t restarts = 0;
  Loader loader(kPatterns({.mishap = Mishap::kKill, .victim = 3}),
                surviving(start_methods().front(), restarts));
  CHECK_THROWS_WITH(runs_true(loader, 8), ContainsSubstring("has now killed 3 workers"));
  CHECK(restarts == 2);
}

// `./dev soak` runs this one with RINGLOADER_SOAK_KILLS=10000.
TEST_CASE("kills at random times lose nothing and leak nothing", "[soak]") {
  const char* setting = std::getenv("RINGLOADER_SOAK_KILLS");
  const std::size_t kills = setting != nullptr ? std::stoul(setting) : 40;
  std::size_t restarts = 0;
  std::optional<Loader> loader(std::in_place, kPatterns({.size = 2'000'000, .ragged = true}),
                               surviving(start_methods().front(), restarts));
  REQUIRE(runs_true(*loader, 50));
  // A worker that is forked while a batch is held costs one more.
  const std::size_t handles = handles_beside_chunks() + 2;

  std::mt19937 random(3);
  for (std::size_t kill = 1; kill <= kills; ++kill) {
    begin(*loader, 2);
    const std::array workers{take(*loader).worker, take(*loader).worker};
    const ipc::ProcessId victim = workers.at(random() % 2);
    std::jthread killer([victim, delay = std::chrono::microseconds(random() % 3000)] {
      std::this_thread::sleep_for(delay);
      kill_process(victim);
    });
    // NOLINTNEXTLINE(bugprone-infinite-loop): the loader's warning counts the restart.
    while (restarts < kill) REQUIRE(runs_true(*loader, 12, static_cast<std::int64_t>(kill)));
    killer.join();
    REQUIRE_FALSE(is_running(victim));
    REQUIRE(eventually([&] { return handles_beside_chunks() <= handles; }));
    const engine::SlotPool::Usage usage = engine::plain_pool().usage();
    REQUIRE(usage.in_use - usage.in_forks <= 160'000);  // A new worker's first two messages.
    REQUIRE(usage.in_forks <= 16'000'000);  // Four batches in flight at each of two forks.
  }
  CHECK(restarts == kills);
  loader.reset();
  CHECK(engine::plain_pool().usage().in_use == 0);
}
