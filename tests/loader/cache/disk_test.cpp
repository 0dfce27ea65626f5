#include <fstream>
#include <numeric>

#include "ringloader/batch/decoder.hpp"
#include "ringloader/cache/checksum.hpp"
#include "ringloader/cache/disk_store.hpp"
#include "ringloader/cache/sources.hpp"
#include "ringloader/cache/store.hpp"
#include "support/support.hpp"

using namespace ringloader;
using namespace ringloader::engine;

namespace {

struct ScratchDirectory {
  ScratchDirectory() = default;
  ScratchDirectory(const ScratchDirectory&) = delete;
  ~ScratchDirectory() { std::filesystem::remove_all(path); }

  DiskStore store(char digit, std::optional<std::uint64_t> max_bytes = {}) const {
    return DiskStore({path, std::string(32, digit), "title", max_bytes,
                      std::numeric_limits<std::int64_t>::max()});
  }

  std::filesystem::path path = std::filesystem::temp_directory_path() /
                               ("ringloader-test-" + std::to_string(ipc::this_process()));
};

// Every hundredth number of a table, backwards, and a run of it twice.
struct TableSample {
  TableSample() {
    std::iota(table.begin(), table.end(), 0);
    const auto at = [&](std::size_t place) {
      return reinterpret_cast<const std::byte*>(&table[place]);
    };
    Encoder encoder(Mode::kSample);
    encoder.array({}, {at(900), 4, {10}, {-400}});
    encoder.array({}, {at(1000), 4, {3000}, {4}});
    encoder.array({}, {at(1001), 4, {2}, {4}});
    draft = encoder.finish();
  }

  std::vector<std::int32_t> table = std::vector<std::int32_t>(4000);
  Draft draft;
};

View next_view(Decoder& decoder) {
  decoder.expect(Tag::kArray);
  return decoder.layout().view;
}

}  // namespace

TEST_CASE("the checksum is XXH64", "[cache]") {
  CHECK(checksum({}) == 0xEF46DB3751D8E999);
}

TEST_CASE("a sample comes back from the disk with its strides and its aliasing", "[cache]") {
  const ScratchDirectory scratch;
  REQUIRE(scratch.store('a').write(7, TableSample().draft, {}, {}));
  CHECK((!scratch.store('a').find(8) && !scratch.store('b').find(7)));
  const auto payload = scratch.store('a').find(7);
  REQUIRE(payload);
  Decoder decoder(*payload, Mode::kSample);
  const View sparse = next_view(decoder);
  const View run = next_view(decoder);
  std::array<std::int32_t, 10> numbers{};
  copy_dense(reinterpret_cast<std::byte*>(numbers.data()), sparse);
  CHECK((sparse.strides == Dims{-400} && numbers.front() == 900 && numbers[8] == 100));
  CHECK(next_view(decoder).data == run.data + 4);
}

TEST_CASE("a record is not served once its source has been written again", "[cache]") {
  const ScratchDirectory scratch;
  DiskStore store = scratch.store('a');
  const std::filesystem::path source = scratch.path / "source";
  std::ofstream(source) << "old";
  SourceWatch watch;
  SourceWatch::note(ipc::name_of(source).c_str(), ipc::FileUse::kRead);
  watch.stop();
  store.write(0, TableSample().draft, watch.sources(SourceWatch::kAll), {});
  CHECK(store.find(0));
  std::ofstream(source) << "new";
  CHECK(!store.find(0));
}

TEST_CASE("a full directory gives up an outdated digest, and then keeps what it has", "[cache]") {
  const ScratchDirectory scratch;
  const TableSample sample;
  for (const char digit : {'a', 'b'}) {
    DiskStore store = scratch.store(digit, 60'000);
    for (std::uint64_t index = 0; index < 5; ++index) {
      CHECK(store.write(index, sample.draft, {}, {}) == (index < 3));
    }
  }
  CHECK(Directory(scratch.path).digests() == std::vector{std::string(32, 'b')});
  CHECK(!ipc::others_can_write(scratch.path));
  Directory(scratch.path).clear();
  CHECK(std::filesystem::is_empty(scratch.path));
}

TEST_CASE("a generation serves one digest, and the later version takes the store", "[cache]") {
  const auto store = Store::create({.length = 1, .max_bytes = 4096});
  const Generation first = store->claim(1, 10);
  CHECK((store->claim(1, 5) == first && store->claim(2, 5) == 0));
  const Generation second = store->claim(2, 20);
  CHECK((second != 0 && second != first && store->claim(1, 10) == 0));
  CHECK(!store->reserve(0, first, {8}));
}
