#include "ringloader/batch/decoder.hpp"

#include <algorithm>

namespace ringloader::engine {
namespace {

constexpr std::uint64_t kWidestItem = 32;

// What torch asks of a tensor. In a sample, an array may be any view that NumPy can make.
bool is_regular(const View& view, std::uint64_t offset) {
  if (view.item_size > kWidestItem || offset % view.item_size != 0) return false;
  const bool is_empty = std::ranges::find(view.shape, 0) != view.shape.end();
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    const bool is_used = !is_empty && view.shape[dim] > 1;
    const auto stride = static_cast<std::uint64_t>(view.strides[dim]);
    if (view.strides[dim] < 0 || (is_used && stride % view.item_size != 0)) return false;
  }
  return true;
}

}  // namespace

// No step can overflow.
bool lies_within(const View& view, std::uint64_t offset, std::uint64_t size) {
  if (view.item_size == 0 || view.shape.size() != view.strides.size() || offset > size ||
      std::ranges::any_of(view.shape, [](std::int64_t length) { return length < 0; })) {
    return false;
  }
  if (std::ranges::find(view.shape, 0) != view.shape.end()) return true;
  if (view.item_size > size - offset) return false;
  std::uint64_t below = offset;
  std::uint64_t above = size - offset - view.item_size;
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    const auto steps = static_cast<std::uint64_t>(view.shape[dim] - 1);
    if (steps == 0) continue;
    const bool falls = view.strides[dim] < 0;
    const auto bits = static_cast<std::uint64_t>(view.strides[dim]);
    const std::uint64_t stride = falls ? 0 - bits : bits;
    std::uint64_t& room = falls ? below : above;
    if (stride > room / steps) return false;
    room -= steps * stride;
  }
  return true;
}

Tag Decoder::tag() {
  const auto tag = body_.get<Tag>();
  const Tag last = mode_ == Mode::kSample ? Tag::kImage : Tag::kAgain;
  if (tag > last) throw CorruptBatch("a value has an unknown tag");
  is_at_array_ = tag == Tag::kArray;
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
  const bool may_be_irregular = mode_ == Mode::kSample && is_at_array_;
  if (!lies_within(view, header.offset, storage.size) ||
      !(may_be_irregular || is_regular(view, header.offset))) {
    throw CorruptBatch("a tensor reaches outside its storage");
  }
  if (storage.data != nullptr) view.data = storage.data + header.offset;
  return {header, std::move(view)};
}

}  // namespace ringloader::engine
