#include <atomic>
#include <cstdlib>
#include <random>

#include "ringloader/cache/record.hpp"
#include "ringloader/ipc/available_memory.hpp"
#include "support/support.hpp"

using namespace ringloader;
using namespace ringloader::engine;
using namespace ringloader::test;

namespace {

constexpr std::uint64_t kLength = 24;
constexpr std::uint64_t kLarge = Record::kLeastMapped + 12345;
constexpr std::uint64_t kAmple = std::uint64_t{256} << 20;

// Every fourth record is mapped, and the others are copied. The bytes tell index and generation.
Bytes content(std::uint64_t index, Generation generation) {
  Bytes bytes(index % 4 == 0 ? kLarge : 1 + (index * 997));
  std::memset(bytes.data(),
              static_cast<int>(1 + ((index + (std::uint64_t{31} * generation)) % 255)),
              bytes.size());
  return bytes;
}

enum class WriteStep { kCounted, kReserved, kWritten, kPublished, kMapped, kDone };

void put(Store& store, std::uint64_t index, WriteStep last = WriteStep::kDone) {
  const auto reach = [&](WriteStep step) {
    if (step == last) kill_process(ipc::this_process());
  };
  const Generation generation = store.count_miss();
  const Bytes bytes = content(index, generation);
  reach(WriteStep::kCounted);
  const auto record = store.reserve(index, generation, {sizeof generation, bytes.size()});
  if (!record) return;
  reach(WriteStep::kReserved);
  record->write(std::array<ByteSpan, 2>{std::as_bytes(std::span(&generation, 1)), bytes});
  reach(WriteStep::kWritten);
  record->publish();
  reach(WriteStep::kPublished);
  const Storage mapped = record->take(1);
  reach(WriteStep::kMapped);
}

struct Sample {
  std::uint64_t index;
  Generation generation;
  Storage memory;

  bool is_intact() const {
    const Bytes expected = content(index, generation);
    return memory.size == expected.size() &&
           std::memcmp(memory.data, expected.data(), memory.size) == 0;
  }
};

std::optional<Sample> get(Store& store, std::uint64_t index) {
  const auto record = store.find(index);
  if (!record) return std::nullopt;
  Generation generation = 0;
  record->read(0, std::as_writable_bytes(std::span(&generation, 1)));
  return Sample{index, generation, record->take(1)};
}

// Loads what is missing, and says whether every record is then there and right.
bool can_be_completed(Store& store) {
  for (std::uint64_t index = 0; index < kLength; ++index) {
    if (!get(store, index)) put(store, index);
    const auto sample = get(store, index);
    if (!sample || !sample->is_intact()) return false;
  }
  return store.info().samples == kLength;
}

// Reads, writes and sometimes clears. Each sample is held for a while, and checked when it goes.
bool churn(Store& store, unsigned seed, int rounds) {
  std::minstd_rand random(seed);
  std::array<std::optional<Sample>, 4> held;
  for (int round = 0; round != rounds; ++round) {
    const std::uint64_t index = random() % kLength;
    auto& sample = held[random() % held.size()];
    if (sample && !sample->is_intact()) return false;
    if (sample = get(store, index); !sample) put(store, index);
    if (random() % 64 == 0) store.clear();
  }
  return true;
}

std::uint64_t variable(const char* name) {
  return std::strtoull(std::getenv(name), nullptr, 10);
}

std::shared_ptr<Store> attach(ipc::InheritedHandle inherited) {
  std::vector<ipc::Segment> segments;
  segments.emplace_back(std::move(inherited.handle), variable("CACHE_TEST_SIZE"));
  return Store::attach(std::move(segments));
}

ipc::Child start(const Role& role, const Store& store, std::uint64_t argument) {
  const ipc::Segment& segment = *store.segments().front();
  set_environment("CACHE_TEST_SIZE", std::to_string(segment.size()));
  set_environment("CACHE_TEST_ARGUMENT", std::to_string(argument));
  return role.start(segment.handle());
}

const Role kDiesWriting("dies writing", [](ipc::InheritedHandle inherited) {
  put(*attach(std::move(inherited)), 0, static_cast<WriteStep>(variable("CACHE_TEST_ARGUMENT")));
  return 0;
});

const Role kChurns("churns", [](ipc::InheritedHandle inherited) {
  const auto seed = static_cast<unsigned>(variable("CACHE_TEST_ARGUMENT"));
  churn(*attach(std::move(inherited)), seed, -1);
  return 42;  // It only ends by itself if it has read a wrong byte.
});

}  // namespace

TEST_CASE("a writer that is killed at any step costs only room", "[cache]") {
  const WriteStep step = GENERATE(WriteStep::kCounted, WriteStep::kReserved, WriteStep::kWritten,
                                  WriteStep::kPublished, WriteStep::kMapped);
  const auto store = Store::create({kLength, kAmple});
  REQUIRE(start(kDiesWriting, *store, static_cast<std::uint64_t>(step)).reap() != 0);

  CHECK(store->info().misses == 1);
  CHECK((store->info().bytes > kLarge) == (step >= WriteStep::kReserved));
  CHECK(get(*store, 0).has_value() == (step >= WriteStep::kPublished));
  CHECK(can_be_completed(*store));
  store->clear();
  CHECK(store->info().bytes == 0);
  CHECK(can_be_completed(*store));
}

TEST_CASE("processes that are killed as they write and clear leave no wrong record", "[cache]") {
  const auto store = Store::create({kLength, kAmple});
  for (unsigned round = 1; round <= 12; ++round) {
    const Generation before = store->generation();
    ipc::Child child = start(kChurns, *store, round);
    const bool began = eventually([&] { return store->generation() != before; });
    const bool intact = churn(*store, 100 + round, static_cast<int>(5 * round));
    kill_process(child.id());
    REQUIRE(child.reap() != 42);
    REQUIRE((began && intact && can_be_completed(*store)));
  }
}

TEST_CASE("racing writers, readers and clears see only whole records", "[cache]") {
  const auto store = Store::create({kLength, GENERATE(kAmple, 3 * kLarge)});
  std::atomic<int> failures = 0;
  std::vector<std::thread> threads;
  for (unsigned seed = 1; seed <= 4; ++seed) {
    threads.emplace_back([&, seed] { failures += churn(*store, seed, 400) ? 0 : 1; });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(failures == 0);
  CHECK(store->info().bytes <= store->info().max_bytes);
}

TEST_CASE("of two writers of one record, the later gives its room back", "[cache]") {
  const auto store = Store::create({kLength, kAmple});
  const Bytes other(100);
  auto slower = store->reserve(1, store->generation(), {other.size()});
  const std::uint64_t reserved = store->info().bytes;
  put(*store, 1);
  const std::uint64_t both = store->info().bytes;
  slower->write(std::array{ByteSpan(other)});
  slower->publish();
  slower.reset();
  CHECK(store->info().bytes == both - reserved);
  CHECK(get(*store, 1).value().is_intact());
}

TEST_CASE("a writer from before a clear neither publishes nor overwrites", "[cache]") {
  const auto store = Store::create({kLength, kAmple});
  const Bytes stale(kLarge);
  const auto record = store->reserve(kLength, store->generation(), {stale.size()});
  store->clear();
  REQUIRE(can_be_completed(*store));
  record->write(std::array{ByteSpan(stale)});
  record->publish();
  CHECK(!store->find(kLength));
  CHECK(can_be_completed(*store));
}

TEST_CASE("an edit of a mapped part is private, and the part outlives its store", "[cache]") {
  auto store = Store::create({kLength, kAmple});
  put(*store, 0);
  std::memset(get(*store, 0).value().memory.data, 0, kLarge);
  const Sample sample = get(*store, 0).value();
  store->clear();
  REQUIRE(can_be_completed(*store));
  store.reset();
  CHECK(sample.is_intact());
}

TEST_CASE("a store takes memory only as it fills, and clear() lets it be used again", "[cache]") {
  const auto store = Store::create({kLength, kAmple});
  const ipc::Segment& segment = *store->segments().front();
  const auto backed = [&] { return segment.backed_size(ipc::Mapping(segment)); };
  CHECK(backed() < kLarge);
  for (int round = 0; round < 5; ++round) {
    REQUIRE(can_be_completed(*store));
    CHECK(backed() >= store->info().bytes);
    CHECK(backed() < store->info().bytes + kLarge);
    store->clear();
  }
}

TEST_CASE("stores with no limit of their own share half of the available memory", "[cache]") {
  auto first = Store::create({kLength});
  const auto second = Store::create({kLength});
  const std::uint64_t half = first->info().max_bytes;
  CHECK((half > ipc::available_memory() / 4 && half < ipc::available_memory()));
  const auto reserve = [&](Store& store) {
    return store.reserve(0, store.generation(), {half / 3 * 2});
  };
  auto most = reserve(*first);
  REQUIRE(most);
  CHECK(!reserve(*second));
  first->clear();
  CHECK(reserve(*second));

  most.reset();
  put(*first, 0);
  first.reset();
  CHECK(second->reserve(0, second->generation(), {half - 4096}));
}

TEST_CASE("a budget stops early if the machine has run short of memory since", "[cache]") {
  const Budget budget(8 * ipc::available_memory());
  CHECK(budget.take(kLarge));
  CHECK(!budget.take(kAmple));
}
