#include "ringloader/batch/decoder.hpp"

#include <algorithm>

namespace ringloader::engine {
namespace {

constexpr std::uint64_t kWidestItem = 32;

// Whether every element lies within `room` bytes. No step can overflow.
bool fits(const View& view, std::uint64_t room) {
  const auto negative = [](std::int64_t value) { return value < 0; };
  if (std::ranges::any_of(view.shape, negative) || std::ranges::any_of(view.strides, negative)) {
    return false;
  }
  if (std::ranges::find(view.shape, 0) != view.shape.end()) return true;
  if (view.item_size > room) return false;
  room -= view.item_size;
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    const auto steps = static_cast<std::uint64_t>(view.shape[dim] - 1);
    const auto stride = static_cast<std::uint64_t>(view.strides[dim]);
    if (steps == 0) continue;
    if (stride % view.item_size != 0 || stride > room / steps) return false;
    room -= steps * stride;
  }
  return true;
}

}  // namespace

Tag Decoder::tag() {
  const auto tag = body_.get<Tag>();
  if (tag > Tag::kAgain) throw CorruptBatch("a value has an unknown tag");
  return tag;
}

void Decoder::expect(Tag wanted) {
  if (tag() != wanted) throw CorruptBatch("a value is not of the expected kind");
}

std::size_t Decoder::length() {
  const auto count = body_.get<std::uint64_t>();
  if (count > body_.left()) throw CorruptBatch("a container is longer than the batch");
  return count;
}

std::size_t Decoder::reference(std::size_t named) {
  const auto number = body_.get<std::uint64_t>();
  if (number >= named) throw CorruptBatch("it refers to a value that it does not hold");
  return number;
}

Layout Decoder::layout() {
  const auto header = body_.get<Header>();
  View view{nullptr, header.item_size, indices(), indices()};
  if (header.storage >= payload_.storages.size()) throw CorruptBatch("a storage is missing");
  const Storage& storage = payload_.storages[header.storage];
  if (header.item_size == 0 || header.item_size > kWidestItem ||
      view.shape.size() != view.strides.size() || header.offset % header.item_size != 0 ||
      header.offset > storage.size || !fits(view, storage.size - header.offset)) {
    throw CorruptBatch("a tensor reaches outside its storage");
  }
  view.data = storage.data + header.offset;
  return {header, std::move(view)};
}

}  // namespace ringloader::engine
