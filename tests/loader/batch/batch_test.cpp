#include <map>
#include <numeric>
#include <random>

#include "ringloader/workers/parent/unpack.hpp"
#include "ringloader/workers/protocol/manifest.hpp"
#include "support/read_all.hpp"
#include "support/support.hpp"

using namespace ringloader::engine;
using namespace ringloader::test;

namespace {

struct Matrix {
  std::vector<std::int32_t> cells = std::vector<std::int32_t>(std::size_t{100} * 100);

  Matrix() { std::iota(cells.begin(), cells.end(), 0); }

  void send(Encoder& encoder, std::size_t first, Dims shape, Dims steps) const {
    for (std::int64_t& step : steps) step *= 4;
    const ByteSpan bytes = std::as_bytes(std::span(cells));
    encoder.tensor({}, {bytes.data() + (4 * first), 4, std::move(shape), std::move(steps)},
                   {this, bytes});
  }
};

std::vector<Layout> layouts_in(const Payload& payload, std::size_t count) {
  Decoder decoder(payload);
  std::vector<Layout> layouts;
  for (; count > 0; --count) {
    decoder.tag();
    layouts.push_back(decoder.layout());
  }
  return layouts;
}

std::vector<std::int32_t> values_of(const Layout& layout) {
  std::vector<std::int32_t> values(layout.view.dense_size() / 4);
  copy_dense(reinterpret_cast<std::byte*>(values.data()), layout.view);
  return values;
}

}  // namespace

TEST_CASE("views that cover much of a storage arrive on the whole of it, with their strides") {
  const Matrix matrix;
  Encoder encoder;
  matrix.send(encoder, 0, {100, 100}, {1, 100});
  matrix.send(encoder, 205, {2}, {1});
  const Payload payload = unflatten(flatten(encoder.finish()));
  const auto layouts = layouts_in(payload, 2);
  REQUIRE(payload.storages.size() == 1);
  CHECK(layouts[0].view.strides == Dims{4, 400});
  CHECK(values_of(layouts[1]) == std::vector{205, 206});
}

TEST_CASE("a view of a much larger storage is compacted") {
  const Matrix matrix;
  Encoder encoder;
  matrix.send(encoder, 7, {3}, {100});
  const Payload payload = unflatten(flatten(encoder.finish()));
  CHECK(payload.storages.at(0).size == 12);
  CHECK(values_of(layouts_in(payload, 1)[0]) == std::vector{7, 107, 207});
}

TEST_CASE("compacted views share a storage only if they overlap") {
  const Matrix matrix;
  Encoder encoder;
  matrix.send(encoder, 11, {3}, {1});
  matrix.send(encoder, 900, {2}, {1});
  matrix.send(encoder, 10, {3}, {1});
  const Payload payload = unflatten(flatten(encoder.finish()));
  const auto layouts = layouts_in(payload, 3);
  CHECK(payload.storages.size() == 2);
  CHECK(layouts[0].view.data == layouts[2].view.data + 4);
  CHECK(values_of(layouts[0]) == std::vector{11, 12, 13});
  CHECK(values_of(layouts[1]) == std::vector{900, 901});
}

TEST_CASE("a reversed array is packed") {
  const Matrix matrix;
  Encoder encoder;
  encoder.array({}, {reinterpret_cast<const std::byte*>(&matrix.cells[2]), 4, {3}, {-4}});
  const Payload payload = unflatten(flatten(encoder.finish()));
  CHECK(values_of(layouts_in(payload, 1)[0]) == std::vector{2, 1, 0});
}

TEST_CASE("a tensor that reaches outside its storage is refused") {
  const Matrix matrix;
  Encoder encoder;
  matrix.send(encoder, 0, {100, 100}, {100, 1});
  Payload payload = unflatten(flatten(encoder.finish()));
  payload.storages[0].size -= 1;
  CHECK_THROWS_AS(layouts_in(payload, 1), CorruptBatch);
}

TEST_CASE("a body with random bytes changed is read within bounds, or refused") {
  const Matrix matrix;
  Encoder encoder;
  encoder.counted(Tag::kList, 3);
  matrix.send(encoder, 3, {4, 5}, {5, 1});
  encoder.indices(std::vector<std::int64_t>{1, 2, 3});
  encoder.integer(5);
  const Bytes sound = flatten(encoder.finish());

  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 5000; ++round) {
    Payload payload = unflatten(sound);
    payload.body[random() % payload.body.size()] = static_cast<std::byte>(random());
    try {
      Decoder decoder(payload);
      read_all(decoder);
    } catch (const CorruptBatch&) {
      ++refused;
    }
  }
  CHECK(refused > 1000);
}

TEST_CASE("a manifest is checked against the slot before any lease is cut") {
  SlotPool pool;
  Kept kept;
  SlotLeases leases;
  leases.push_back(pool.take(4 * kLeastLeased));
  const Extent slot = leases[0].extent();
  const auto unpack_with = [&](std::vector<Manifest::Entry> storages) {
    const Bytes bytes = Manifest{.storages = std::move(storages)}.write();
    std::memcpy(leases[0].data(), bytes.data(), bytes.size());
    return unpack(leases, {slot.chunk, slot.offset, bytes.size()}, kept);
  };
  const auto at = [&](std::uint64_t offset, std::uint64_t size) {
    return Manifest::Entry{{slot.chunk, slot.offset + offset, size}, 1};
  };

  CHECK_THROWS_AS(unpack_with({at(slot.size - 64, 65)}), CorruptBatch);
  CHECK_THROWS_AS(unpack_with({at(1024, ~std::uint64_t{0})}), CorruptBatch);
  CHECK_THROWS_AS(unpack_with({at(1025, 8)}), CorruptBatch);
  CHECK_THROWS_AS(unpack_with({at(1024, kLeastLeased), at(2048, kLeastLeased)}), CorruptBatch);
  CHECK(leases[0].extent() == slot);

  const Payload payload = unpack_with({at(1024, 8), at(2048, kLeastLeased)});
  leases.clear();
  CHECK(payload.storages[0].lease == nullptr);
  CHECK(pool.usage().in_use == kLeastLeased);
}

TEST_CASE("windows that interleave in memory are compacted, and share what they shared") {
  const Matrix matrix;
  Encoder encoder;
  matrix.send(encoder, 10, {100, 3}, {100, 1});
  matrix.send(encoder, 12, {100, 2}, {100, 1});
  matrix.send(encoder, 14, {100, 2}, {100, 1});
  const Payload payload = unflatten(flatten(encoder.finish()));
  const auto layouts = layouts_in(payload, 3);
  CHECK(payload.size() - payload.body.size() == std::size_t{4} * 100 * (4 + 2));
  CHECK(layouts[1].view.data == layouts[0].view.data + 8);
  CHECK(layouts[2].header.storage != layouts[0].header.storage);
  CHECK(values_of(layouts[1]).back() == 9913);
}

TEST_CASE("any views arrive with their values, and with one copy of each element") {
  const Matrix matrix;
  std::mt19937 random(3);
  const std::vector<std::int64_t> steps{0, 1, 1, 2, 3, 7, 100, 100, 200, 1000, 1000};
  for (int round = 0; round < 2000; ++round) {
    Encoder encoder;
    std::vector<std::vector<std::int32_t>> expected(1 + (random() % 4));
    for (auto& values : expected) {
      Dims shape(random() % 4);
      Dims strides(shape.size());
      View view{nullptr, 4, {}, {}};
      for (std::size_t dim = 0; dim < shape.size(); ++dim) {
        view.shape.push_back(shape[dim] = 1 + static_cast<std::int64_t>(random() % 4));
        view.strides.push_back(4 * (strides[dim] = steps[random() % steps.size()]));
      }
      const std::size_t nudge = (random() % 3) + (100 * (random() % 3));
      const std::size_t first = round % 2 == 0 ? 96 + nudge : 10'000 - (view.reach() / 4) - nudge;
      view.data = reinterpret_cast<const std::byte*>(&matrix.cells[first]);
      values = values_of({{}, view});
      matrix.send(encoder, first, shape, strides);
    }
    const Payload payload = unflatten(flatten(encoder.finish()));
    std::map<std::int32_t, const std::byte*> places;
    std::size_t index = 0;
    for (const Layout& layout : layouts_in(payload, expected.size())) {
      REQUIRE(values_of(layout) == expected[index++]);
      const std::byte* last = layout.view.data + layout.view.reach() - 4;
      REQUIRE(places.try_emplace(values_of(layout).front(), layout.view.data).first->second ==
              layout.view.data);
      REQUIRE(places.try_emplace(values_of(layout).back(), last).first->second == last);
    }
  }
}
