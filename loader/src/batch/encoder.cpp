#include "ringloader/batch/encoder.hpp"

#include <algorithm>
#include <functional>

#include "ringloader/batch/compaction.hpp"

namespace ringloader::engine {
namespace {

// A view is compacted when what it lies in is this many times larger, and more than a page.
bool much_larger(std::size_t whole, std::size_t used) {
  return whole > 4096 && whole / 4 > used;
}

View transposed(View view) {
  std::ranges::reverse(view.shape);
  std::ranges::reverse(view.strides);
  return view;
}

}  // namespace

void Encoder::integer(std::int64_t value) {
  tag(Tag::kInt);
  body_.put(value);
}

void Encoder::real(double value) {
  tag(Tag::kFloat);
  body_.put(value);
}

void Encoder::blob(Tag tag, ByteSpan bytes) {
  body_.put(tag);
  body_.put_counted(bytes);
}

void Encoder::indices(std::span<const std::int64_t> values) {
  tag(Tag::kIndices);
  body_.put_counted(values);
}

void Encoder::counted(Tag tag, std::size_t count) {
  body_.put(tag);
  body_.put<std::uint64_t>(count);
}

void Encoder::describe(const Header& header, const Dims& shape, const Dims& strides) {
  body_.put(header);
  body_.put_counted<std::int64_t>(shape);
  body_.put_counted<std::int64_t>(strides);
}

void Encoder::tensor(Element element, View view, Backing backing) {
  tag(Tag::kTensor);
  const std::size_t position = body_.bytes().size();
  describe({storages_.size(), 0, view.item_size, element}, view.shape, view.strides);
  if (view.reach() == 0) {
    storages_.push_back({View::of({}), true});
  } else {
    // Which storage it gets is known only when every tensor has been seen.
    tensors_.push_back({position, element, std::move(view), backing});
  }
}

void Encoder::array(Element element, const View& view) {
  tag(Tag::kArray);
  const bool column_major = !view.is_row_major() && transposed(view).is_row_major();
  const View packed = column_major ? transposed(view) : view;
  Dims strides = row_major_strides(packed.shape, packed.item_size);
  if (column_major) std::ranges::reverse(strides);
  describe({storages_.size(), 0, view.item_size, element}, view.shape, strides);
  storages_.push_back({packed, false});
}

Draft Encoder::finish() {
  std::ranges::sort(tensors_, [](const Pending& left, const Pending& right) {
    return left.backing.identity != right.backing.identity
               ? std::less()(left.backing.identity, right.backing.identity)
               : left.view.data < right.view.data;
  });
  for (auto first = tensors_.begin(); first != tensors_.end();) {
    const auto last = std::find_if(first, tensors_.end(), [&](const Pending& tensor) {
      return tensor.backing.identity != first->backing.identity;
    });
    place_sharers({first, last});
    first = last;
  }
  return {std::move(body_.bytes()), std::move(storages_)};
}

// All the tensors on one storage, by address. They get the whole of it, unless it is much larger.
void Encoder::place_sharers(std::span<const Pending> sharers) {
  const ByteSpan whole = sharers.front().backing.bytes;
  std::size_t used = 0;
  for (const Pending& tensor : sharers) {
    used += std::min(tensor.view.dense_size(), tensor.view.reach());
  }
  if (!much_larger(whole.size(), used)) {
    for (const Pending& tensor : sharers) {
      place(tensor, static_cast<std::size_t>(tensor.view.data - whole.data()), tensor.view.strides);
    }
    storages_.push_back({View::of(whole), true});
    return;
  }
  std::vector<View> views;
  views.reserve(sharers.size());
  for (const Pending& tensor : sharers) views.push_back(tensor.view);
  for (Part& part : compact(whole, views)) {
    for (const auto& [view, offset, strides] : part.members) place(sharers[view], offset, strides);
    storages_.push_back({std::move(part.source), true});
  }
}

// Rewrites the tensor's description for the next storage.
void Encoder::place(const Pending& tensor, std::size_t offset, const Dims& strides) {
  const Header header{storages_.size(), offset, tensor.view.item_size, tensor.element};
  std::byte* at = body_.bytes().data() + tensor.position;
  std::memcpy(at, &header, sizeof header);
  if (strides.empty()) return;
  const std::size_t dims = strides.size() * sizeof(std::int64_t);
  std::memcpy(at + sizeof header + (2 * sizeof(std::uint64_t)) + dims, strides.data(), dims);
}

}  // namespace ringloader::engine
