#include "ringloader/batch/encoder.hpp"

#include <algorithm>
#include <functional>

#include "ringloader/batch/compaction.hpp"
#include "ringloader/batch/regions.hpp"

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

void describe(ByteWriter& body, const Header& header, const Dims& shape, const Dims& strides) {
  body.put(header);
  body.put_counted<std::int64_t>(shape);
  body.put_counted<std::int64_t>(strides);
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

void Encoder::tensor(Element element, View view, Backing backing) {
  place_later(Tag::kTensor, element, std::move(view), backing);
}

// Which storage a view gets is known only when all have been seen.
void Encoder::place_later(Tag tag, Element element, View view, Backing backing) {
  body_.put(tag);
  const std::size_t position = body_.bytes().size();
  const bool is_empty = view.dense_size() == 0;
  if (is_empty && mode_ == Mode::kSample) element.flags |= Element::kAlone;
  describe(body_, {storages_.size(), 0, view.item_size, element}, view.shape, view.strides);
  if (is_empty) {
    storages_.push_back({View::of({}), true});
  } else {
    tensors_.push_back({position, element, std::move(view), backing});
  }
}

void Encoder::pixels(Element element, const View& view) {
  tag(Tag::kArray);
  describe(body_, {storages_.size(), 0, view.item_size, element}, view.shape, view.strides);
  pixel_storages_.push_back(storages_.size());
  storages_.push_back({view, false});
}

void Encoder::array(Element element, const View& view) {
  if (mode_ == Mode::kSample) return place_later(Tag::kArray, element, view, {});
  tag(Tag::kArray);
  const bool column_major = !view.is_row_major() && transposed(view).is_row_major();
  const View packed = column_major ? transposed(view) : view;
  Dims strides = row_major_strides(packed.shape, packed.item_size);
  if (column_major) std::ranges::reverse(strides);
  describe(body_, {storages_.size(), 0, view.item_size, element}, view.shape, strides);
  storages_.push_back({packed, false});
}

Draft Encoder::finish() {
  if (mode_ == Mode::kSample) return finish_sample();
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

Draft Encoder::finish_sample() {
  std::vector<View> views;
  views.reserve(tensors_.size());
  for (const Pending& leaf : tensors_) views.push_back(leaf.view);
  const std::vector<Region> regions = regions_of(views);

  // The regions that are rebuilt are numbered after all that is stored.
  std::size_t next_rebuilt = storages_.size();
  std::uint64_t rebuilt = 0;
  for (const Region& region : regions) {
    next_rebuilt += region.start != nullptr ? 1 : region.members.size();
    rebuilt += region.start != nullptr ? 0 : 1;
  }
  ByteWriter whole;
  whole.put_counted<std::uint64_t>(pixel_storages_);
  whole.put(rebuilt);
  for (const Region& region : regions) {
    const std::size_t storage = region.start != nullptr ? storages_.size() : next_rebuilt++;
    for (const auto& [number, offset, strides] : region.members) {
      Pending& leaf = tensors_[number];
      if (leaf.backing.identity != nullptr && offset % leaf.view.item_size != 0) {
        throw std::invalid_argument(
            "tensors share memory at offsets that do not suit their dtypes");
      }
      if (region.members.size() == 1) leaf.element.flags |= Element::kAlone;
      place(leaf, storage, offset, strides);
    }
    if (region.start != nullptr) {
      storages_.push_back({View::of({region.start, region.size}), true});
      continue;
    }
    whole.put<std::uint64_t>(region.size);
    whole.put<std::uint64_t>(region.members.size());
    for (const auto& [number, offset, strides] : region.members) {
      View elements = unrepeated(views[number]);
      describe(whole, {storages_.size(), offset, elements.item_size, {}}, elements.shape, strides);
      storages_.push_back({std::move(elements), true});
    }
  }
  whole.put_all<std::byte>(body_.bytes());
  return {std::move(whole.bytes()), std::move(storages_)};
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
      const auto offset = static_cast<std::size_t>(tensor.view.data - whole.data());
      place(tensor, storages_.size(), offset, tensor.view.strides);
    }
    storages_.push_back({View::of(whole), true});
    return;
  }
  std::vector<View> views;
  views.reserve(sharers.size());
  for (const Pending& tensor : sharers) views.push_back(tensor.view);
  for (Part& part : compact(whole, views)) {
    for (const auto& [view, offset, strides] : part.members) {
      place(sharers[view], storages_.size(), offset, strides);
    }
    storages_.push_back({std::move(part.source), true});
  }
}

// Rewrites the tensor's description.
void Encoder::place(const Pending& tensor, std::size_t storage, std::size_t offset,
                    const Dims& strides) {
  const Header header{storage, offset, tensor.view.item_size, tensor.element};
  std::byte* at = body_.bytes().data() + tensor.position;
  std::memcpy(at, &header, sizeof header);
  if (strides.empty()) return;
  const std::size_t dims = strides.size() * sizeof(std::int64_t);
  std::memcpy(at + sizeof header + (2 * sizeof(std::uint64_t)) + dims, strides.data(), dims);
}

}  // namespace ringloader::engine
