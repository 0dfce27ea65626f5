#include <random>

#include "ringloader/ipc/doorbell.hpp"
#include "ringloader/memory/slot_sizer.hpp"
#include "support/support.hpp"

using namespace ringloader;
using namespace ringloader::engine;
using namespace ringloader::test;

constexpr std::uint64_t kMiB = std::uint64_t{1} << 20;

TEST_CASE("neighbouring ranges merge, but not across chunks") {
  RangeSet set;
  set.add({1, 0, 64});
  set.add({1, 128, 64});
  set.add({2, 192, 64});
  set.add({1, 64, 64});
  CHECK(set.largest() == Extent{1, 0, 192});
  set.remove({1, 64, 32});
  CHECK(set.best_fit(65) == Extent{1, 96, 96});
  CHECK(set.total() == 224);
}

TEST_CASE("leases never overlap, and may end in any order") {
  SlotPool pool({.least_chunk = 2 * kMiB, .least_cap = 4 * kMiB});
  std::mt19937 random(2);
  std::vector<std::pair<Lease, std::byte>> held;
  for (int step = 0; step < 2000; ++step) {
    if (held.size() < 40 && random() % 2 == 0) {
      auto& [lease, mark] = held.emplace_back(pool.take(1 + (random() % 300'000)), std::byte(step));
      lease.expose();
      std::memset(lease.data(), std::to_integer<int>(mark), lease.extent().size);
    } else if (!held.empty()) {
      std::swap(held[random() % held.size()], held.back());
      const auto& [lease, mark] = held.back();
      REQUIRE((lease.data()[0] == mark && lease.data()[lease.extent().size - 1] == mark));
      held.pop_back();
    }
  }
  held.clear();
  CHECK(pool.usage().in_use == 0);
  CHECK(pool.usage().idle <= 4 * kMiB);
}

// Wine lets a program touch a page that it has not committed, where Windows does not.
TEST_CASE("all that is lent has been backed") {
  SlotPool pool;
  std::vector<Lease> held;
  for (const std::uint64_t size : {100UL, 3'000'000UL, 5'000'000UL, 64UL}) {
    const Chunk& chunk = held.emplace_back(pool.take(size)).chunk();
    const SlotPool::Usage usage = pool.usage();
    CHECK(chunk.segment.backed_size(chunk.mapping) == usage.in_use + usage.idle);
    CHECK(held.back().extent().end() <= usage.in_use + usage.idle);
  }
}

TEST_CASE("chunks stay few however much is held") {
  SlotPool pool({.least_chunk = 2 * kMiB});
  std::vector<Lease> held(400);
  for (Lease& lease : held) lease = pool.take(kMiB / 2);
  CHECK(pool.usage().chunks <= 12);
}

TEST_CASE("idle memory is kept while a loader expects to need it") {
  SlotPool pool({.least_cap = 0});
  pool.expect(1, 16 * kMiB);
  pool.take(8 * kMiB).expose();
  CHECK(pool.usage().idle == 8 * kMiB);
  pool.expect(1, 0);
  CHECK(pool.usage().chunks == 0);
}

TEST_CASE("a batch past the limit is refused, and leases stay as they were") {
  SlotPool pool;
  const Lease held = pool.take(64);
  CHECK_THROWS_WITH(pool.take(kMaxBatchSize + 1), ContainsSubstring("limit is 256 GiB"));
  CHECK(pool.usage().in_use == 64);
}

TEST_CASE("a range that a forked child can read is not lent again while it lives") {
  if (!ipc::Child::can_fork()) SKIP("there is no fork here");
  SlotPool pool;
  const ipc::Doorbell go;
  Lease lease = pool.take(2 * kMiB);
  lease.expose();
  const Extent seen = lease.extent();
  ipc::Child child = ipc::Child::fork([&] {
    lease = {};  // This must not touch the parent's ledger or memory.
    return ipc::wait_one(go.waitable(), patiently()).cause == ipc::Woken::Cause::kReady ? 0 : 1;
  });
  lease = {};
  const Lease other = pool.take(2 * kMiB);
  CHECK(other.extent() != seen);
  go.ring();
  CHECK(child.reap() == 0);
  CHECK(pool.take(2 * kMiB).extent() == seen);
}

TEST_CASE("a wish that has expired is dropped at the next tidy") {
  SlotPool pool({.least_cap = 0});
  pool.expect(1, 16 * kMiB);
  pool.take(8 * kMiB).expose();
  const auto now = ipc::Clock::now();
  pool.expect(1, 16 * kMiB, now);
  CHECK(pool.usage().idle == 8 * kMiB);
  CHECK(pool.next_expiry() == now);
  pool.tidy();
  CHECK(pool.usage().chunks == 0);
  CHECK(pool.next_expiry() == ipc::kNever);
}

TEST_CASE("a loader's memory has an expiry between epochs, and none during one") {
  SlotPool pool;
  SlotSizer sizer;
  sizer.prepare(pool, 2);
  sizer.begin_epoch();
  sizer.learn({{}, {{.size = 8 * kMiB}}});
  pool.take(16 * kMiB).expose();
  sizer.rest();
  CHECK(pool.next_expiry() != ipc::kNever);
  sizer.begin_epoch();
  CHECK(pool.next_expiry() == ipc::kNever);
  CHECK(pool.usage().idle == 16 * kMiB);
  sizer.release();
  CHECK(pool.usage().chunks == 0);
}

TEST_CASE("one large batch does not make the next slots large") {
  SlotPool pool;
  SlotSizer sizer;
  sizer.prepare(pool, 8);
  sizer.learn({{}, {{.size = 64 * kMiB}}});
  CHECK(sizer.lend(100).front().extent().size < kMiB);
}

TEST_CASE("a chunk is unregistered only on request, and while the pool is not locked") {
  SlotPool pool({.least_cap = 0, .whole_chunks = true});
  std::optional<std::size_t> chunks;
  Lease lease = pool.take(kMiB);
  lease.chunk().registration = {&pool, [&](SlotPool* seen) { chunks = seen->usage().chunks; }};
  lease = {};
  CHECK(pool.device_use().has_surplus);
  CHECK(!chunks);
  pool.close_surplus();
  CHECK(chunks == 0);
}

TEST_CASE("a private lease is private across a fork, and shared again afterwards") {
  if (!ipc::Child::can_fork()) SKIP("there is no fork here");
  SlotPool pool;
  const ipc::Doorbell go;
  Lease lease = pool.take(kMiB);
  std::byte* data = lease.data();
  const ipc::Mapping workers_view(lease.chunk().segment);
  lease.expose();
  REQUIRE(lease.keep_private());
  ipc::Child child = ipc::Child::fork([&] {
    data[0] = std::byte{1};
    ipc::wait_one(go.waitable(), patiently());
    return std::to_integer<int>(data[kMiB - 1]);
  });
  data[kMiB - 1] = std::byte{2};
  go.ring();
  CHECK(child.reap() == 0);
  CHECK(data[0] == std::byte{0});
  lease = {};
  data[0] = std::byte{3};
  CHECK(workers_view.data()[0] == std::byte{3});
}
