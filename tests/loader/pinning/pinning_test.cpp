// The real pin thread and driver-loading code, against the stand-in driver.
#include <list>

#include "loader/patterns.hpp"
#include "ringloader/ipc/library.hpp"
#include "ringloader/pinning/device_guard.hpp"

using namespace ringloader;
using namespace ringloader::test;

namespace {

template <typename Result, typename... Args>
Result stand_in(const std::string& name, Args... args) {
  static const ipc::Library driver(STAND_IN_DRIVER_PATH, STAND_IN_DRIVER);
  return reinterpret_cast<Result (*)(Args...)>(driver.find(("stand_in_" + name).c_str()))(args...);
}

struct Behaviour {
  int refuses = 0;
  int blind = 0;
  int capturing = 0;
};

void behave(Behaviour behaviour) {
  stand_in<void>("behave", behaviour.refuses, behaviour.blind, behaviour.capturing, /*busy=*/0);
}

struct Pinned {
  explicit Pinned(const std::string& route, Behaviour behaviour = {}) {
    behave(behaviour);
    set_environment("RINGLOADER_PIN", route);
    Loader::Options options = options_for(start_methods().front());
    const auto allocate = [this](const std::vector<std::size_t>& sizes, bool on_pin_thread) {
      (on_pin_thread ? staged : staged_late) += 1;
      std::vector<engine::Storage> storages(sizes.size());
      std::ranges::transform(sizes, storages.begin(), engine::Storage::on_heap);
      return storages;
    };
    options.pinning = {allocate, 0};
    options.warn = [this](const std::string& text) { warnings.push_back(text); };
    loader.emplace(kPatterns({.size = 1'000'000}), options);
  }
  ~Pinned() {
    behave({});
    stand_in<void>("long_kernel", 0);
    loader.reset();
    set_environment("RINGLOADER_PIN", "");
    CHECK(eventually([] {
      engine::DeviceGuard::instance().fence();
      return engine::pinned_pool().usage().chunks == 0;
    }));
    CHECK(eventually([] { return stand_in<std::size_t>("registered_bytes") == 0; }));
    CHECK(stand_in<int>("violations") == 0);
  }

  // Queues a copy from inside each batch and drops the batch at once. Returns how many are wrong.
  std::size_t race(int device) {
    constexpr std::size_t kSkipped = 256'000;  // After which the pattern repeats.
    std::list<engine::Bytes> on_device;
    begin(*loader, 60);
    while (auto reader = loader->next()) {
      const Buffer bytes = reader->read<Pattern>().bytes;
      engine::Bytes& target = on_device.emplace_back(bytes.size() - kSkipped);
      REQUIRE(stand_in<int>("copy", device, target.data(), bytes.data() + kSkipped, target.size()));
    }
    stand_in<void>("synchronize");
    std::int64_t index = 0;
    return std::ranges::count_if(on_device,
                                 [&](auto& bytes) { return !is_intact(index++, bytes); });
  }

  std::atomic<int> staged = 0;
  std::atomic<int> staged_late = 0;
  std::vector<std::string> warnings;
  std::optional<Loader> loader;
};

}  // namespace

TEST_CASE("a slot is not reused while a copy from it is queued, on any device") {
  Pinned pinned("direct");
  CHECK(pinned.race(GENERATE(0, 1)) == 0);
  CHECK(pinned.staged == 0);
  CHECK(pinned.warnings.empty());
}

TEST_CASE("that race is lost when the guard sees nothing") {
  Pinned pinned("direct", {.blind = 1});
  CHECK(pinned.race(0) > 0);
}

TEST_CASE("pinned memory follows what is in flight, and is registered once") {
  Pinned pinned("direct");
  const auto step = [&] {
    // A real loop would wait for its device here.
    return take(*pinned.loader).bytes.size() > 0 &&
           eventually([] { return engine::pinned_pool().usage().in_use < 8'000'000; });
  };
  const int before = stand_in<int>("registrations");
  begin(*pinned.loader, 150);
  for (int count = 0; count < 150; ++count) REQUIRE(step());
  CHECK(stand_in<int>("registrations") - before <= 3);
  CHECK(stand_in<std::size_t>("registered_bytes") <= std::size_t{32} << 20);
}

TEST_CASE("the pin thread registers beside a graph capture, and dropping a batch calls nothing") {
  Pinned pinned("direct", {.capturing = 1});
  begin(*pinned.loader, 4);
  CHECK(is_intact(take(*pinned.loader)));
  CHECK(stand_in<std::size_t>("registered_bytes") > 0);
}

TEST_CASE("behind a long kernel the ring stops growing, and further batches are copied") {
  Pinned pinned("direct");
  stand_in<void>("long_kernel", 1);
  CHECK(runs_true(*pinned.loader, 200));
  CHECK(pinned.staged > 100);
  CHECK(stand_in<std::size_t>("registered_bytes") <= std::size_t{100} << 20);

  stand_in<void>("long_kernel", 0);
  REQUIRE(eventually([] { return engine::pinned_pool().usage().in_use == 0; }));
  pinned.staged = 0;
  CHECK(runs_true(*pinned.loader, 10));
  CHECK(pinned.staged == 0);
  CHECK(pinned.warnings.empty());
}

TEST_CASE("a loader that has ended gives the ring back with no further call") {
  Pinned pinned("direct");
  begin(*pinned.loader, 20);
  CHECK(is_intact(take(*pinned.loader)));
  pinned.loader.reset();
  CHECK(eventually([] { return stand_in<std::size_t>("registered_bytes") == 0; }));
}

TEST_CASE("the ring is not unregistered behind a long kernel") {
  Pinned pinned("direct");
  CHECK(runs_true(*pinned.loader, 10));
  REQUIRE(eventually([] { return engine::pinned_pool().usage().in_use == 0; }));
  stand_in<void>("long_kernel", 1);
  CHECK(eventually([] {
    engine::DeviceGuard::instance().fence();
    return stand_in<int>("waiting_threads") == 1;
  }));
  CHECK(engine::pinned_pool().device_use().has_surplus);
}

TEST_CASE("a forked child reads a pinned batch of its parent") {
  if (start_methods().front() != StartMethod::kFork) SKIP("there is no fork here");
  Pinned pinned("direct");
  begin(*pinned.loader, 1);
  const Pattern held = take(*pinned.loader);
  REQUIRE(stand_in<int>("is_registered", held.bytes.data()));
  ipc::Child child = ipc::Child::fork([&] { return is_intact(held) ? 0 : 1; });
  CHECK(child.reap() == 0);
}

TEST_CASE("the default route is staged, and the pin thread works ahead of the loop") {
  Pinned pinned("");
  begin(*pinned.loader, 20);
  CHECK(eventually([&] { return pinned.staged == 4; }));
  CHECK(runs_true(*pinned.loader, 20));
  CHECK(eventually([] { return stand_in<std::size_t>("registered_bytes") == 0; }));
  CHECK(pinned.warnings.empty());
}

TEST_CASE("a refused registration gives the right data and one warning") {
  Pinned pinned("direct", {.refuses = 1});
  CHECK(runs_true(*pinned.loader, 20));
  CHECK(pinned.staged == 20);
  REQUIRE(pinned.warnings.size() == 1);
  CHECK_THAT(pinned.warnings[0], ContainsSubstring("CUDA_ERROR_NOT_SUPPORTED"));
}

TEST_CASE("a loader that another thread drives takes the staged route") {
  Pinned pinned("direct");
  bool right = false;
  std::thread([&] { right = runs_true(*pinned.loader, 20); }).join();
  CHECK(right);
  CHECK(pinned.staged + pinned.staged_late == 20);
  CHECK(pinned.warnings.size() == 1);
}

TEST_CASE("a hundred early breaks never confuse the pin thread") {
  Pinned pinned(GENERATE("direct", "staged"));
  for (std::int64_t first = 0; first < 10'000; first += 100) {
    begin(*pinned.loader, 50, first);
    const Pattern batch = take(*pinned.loader);
    REQUIRE((batch.index == first && is_intact(batch)));
  }
}

TEST_CASE("another loader can start while a pin thread runs") {
  Pinned pinned("direct");
  begin(*pinned.loader, 100);
  for (int round = 0; round < 5; ++round) {
    const Pattern held = take(*pinned.loader);
    Loader other(kPatterns({}), options_for(start_methods().front()));
    CHECK(runs_true(other, 4));
    CHECK(is_intact(held));
  }
}

TEST_CASE("an unknown route is refused") {
  CHECK_THROWS_WITH(Pinned("fast"), ContainsSubstring("'direct' or 'staged'"));
  set_environment("RINGLOADER_PIN", "");
}
