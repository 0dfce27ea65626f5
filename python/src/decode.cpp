#include "decode.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <system_error>

#include "arrays.hpp"
#include "encode.hpp"
#include "ringloader/batch/decoder.hpp"
#include "ringloader/batch/regions.hpp"
#include "ringloader/ipc/handle_queue.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

using engine::CorruptBatch;
using engine::Tag;

// An unpickled array of up to this size owns its memory, and so can be resized.
constexpr std::size_t kMostOwned = 1000;

py::dtype numeric_dtype(const engine::Layout& layout) {
  const std::uint32_t code = layout.header.element.dtype;
  if (!is_numeric(code)) throw CorruptBatch("an array has an unknown dtype");
  py::dtype dtype(static_cast<int>(code));
  if (static_cast<std::size_t>(dtype.itemsize()) != layout.view.item_size) {
    throw CorruptBatch("a dtype has the wrong size");
  }
  return dtype;
}

// A small tensor or array of a sample gets memory from torch or NumPy, as a new one does.
bool may_own_memory(const engine::Layout& layout, const engine::Storage& storage) {
  return (layout.header.element.flags & engine::Element::kAlone) != 0 &&
         storage.size < engine::Record::kLeastMapped &&
         storage.size <= (2 * layout.view.dense_size()) + 256;
}

class Builder {
 public:
  explicit Builder(const engine::Payload& batch)
      : decoder_(batch), storages_(batch.storages.size()), handle_queue_(batch.handles.get()) {}
  Builder(engine::SampleReader& sample, py::handle make_image)
      : decoder_(sample.payload(), engine::Mode::kSample),
        sample_(&sample),
        make_image_(make_image),
        storages_(sample.payload().storages.size()) {}

  py::object value(std::size_t depth = 0) {
    if (depth > engine::kMaxDepth) throw CorruptBatch("it is nested too deeply");
    const Tag tag = decoder_.tag();
    if (tag != Tag::kNamed) return build(tag, depth);
    const std::size_t number = named_.size();
    named_.emplace_back();
    py::object object = build(decoder_.tag(), depth);
    named_[number] = object;
    return object;
  }

  py::tuple pickle_and_leaves() {
    decoder_.expect(Tag::kOpaque);
    const py::bytes pickle = to_bytes(decoder_.blob());
    return py::make_tuple(pickle, value());
  }

  std::size_t images() const { return images_.size(); }

 private:
  py::object build(Tag tag, std::size_t depth) {
    switch (tag) {
      case Tag::kNone:
        return py::none();
      case Tag::kFalse:
      case Tag::kTrue:
        return py::bool_(tag == Tag::kTrue);
      case Tag::kInt:
        return py::int_(decoder_.integer());
      case Tag::kFloat:
        return py::float_(decoder_.real());
      case Tag::kText:
        return text();
      case Tag::kBytes:
        return to_bytes(decoder_.blob());
      case Tag::kIndices:
        return indices();
      case Tag::kList:
        return items<py::list>(depth);
      case Tag::kTuple:
        return items<py::tuple>(depth);
      case Tag::kDict:
        return dict(depth);
      case Tag::kTensor:
        return sample_ != nullptr ? sample_tensor() : tensor();
      case Tag::kArray:
        return sample_ != nullptr ? sample_array() : array();
      case Tag::kImage:
        return image();
      case Tag::kHandle:
        return attachment();
      case Tag::kAgain:
        return again();
      default:
        throw CorruptBatch("a value is out of place");
    }
  }

  py::object text() {
    const engine::ByteSpan utf8 = decoder_.blob();
    return py::str(reinterpret_cast<const char*>(utf8.data()), utf8.size());
  }

  py::object indices() {
    const std::vector<std::int64_t> numbers = decoder_.indices();
    py::list list(numbers.size());
    for (std::size_t index = 0; index < numbers.size(); ++index) {
      PyList_SET_ITEM(list.ptr(), index, py::int_(numbers[index]).release().ptr());
    }
    return list;
  }

  template <typename Sequence>
  py::object items(std::size_t depth) {
    std::vector<py::object> values(decoder_.length());
    for (py::object& item : values) item = value(depth + 1);
    Sequence sequence(values.size());
    for (std::size_t index = 0; index < values.size(); ++index) sequence[index] = values[index];
    return sequence;
  }

  py::object dict(std::size_t depth) {
    py::dict dict;
    for (std::size_t left = decoder_.length(); left > 0; --left) {
      const py::object key = value(depth + 1);
      dict[key] = value(depth + 1);
    }
    return dict;
  }

  py::object tensor() {
    const engine::Layout layout = decoder_.layout();
    return TorchApi::get().make_tensor(layout, decoder_.storage(layout),
                                       storages_[layout.header.storage]);
  }

  py::object array() {
    const engine::Layout layout = decoder_.layout();
    const engine::View& view = layout.view;
    const py::dtype dtype = numeric_dtype(layout);
    const engine::Storage& storage = decoder_.storage(layout);
    if (storage.size > kMostOwned) {
      return py::array(dtype, view.shape, view.strides, view.data, keeper_of(storage));
    }
    if (view.reach() != view.dense_size()) throw CorruptBatch("an array is not packed");
    py::array copy(dtype, view.shape, view.strides);
    if (view.dense_size() > 0) std::memcpy(copy.mutable_data(), view.data, view.dense_size());
    return copy;
  }

  py::object sample_tensor() {
    const TorchApi& torch = TorchApi::get();
    engine::Layout layout = decoder_.layout();
    layout.header.element.dtype = torch.dtype_stored_as(layout.header.element.dtype);
    if (may_own_memory(layout, decoder_.storage(layout))) {
      std::byte* data = nullptr;
      py::object tensor = torch.empty_like(layout, data);
      sample_->copy(layout, data);
      return tensor;
    }
    const engine::Storage& storage = sample_->take(layout);
    return torch.make_tensor(layout, storage, storages_[layout.header.storage]);
  }

  py::object sample_array() {
    engine::Layout layout = decoder_.layout();
    const engine::View& view = layout.view;
    const auto [code, flags] = layout.header.element;
    const py::dtype dtype = code == kNumpyVoid ? py::dtype("V" + std::to_string(view.item_size))
                                               : numeric_dtype(layout);
    if (may_own_memory(layout, decoder_.storage(layout)) && view.is_row_major()) {
      py::array array(dtype, view.shape, view.strides);
      sample_->copy(layout, static_cast<std::byte*>(array.mutable_data()));
      return array;
    }
    const engine::Storage& storage = sample_->take(layout);
    py::array array(dtype, view.shape, view.strides, view.data, keeper_of(storage));
    // A read-only array becomes writable, unless a write would show in a second place.
    const bool is_alone = (flags & engine::Element::kAlone) != 0;
    if ((flags & kReadOnly) != 0 && (!is_alone || view.dense_size() > storage.size ||
                                     engine::unrepeated(view).shape != view.shape)) {
      py::detail::array_proxy(array.ptr())->flags &= ~py::detail::npy_api::NPY_ARRAY_WRITEABLE_;
    }
    return array;
  }

  py::object image() {
    decoder_.expect(Tag::kOpaque);
    const py::bytes description = to_bytes(decoder_.blob());
    decoder_.expect(Tag::kArray);
    py::object image = make_image_(description, sample_array());
    images_.push_back(image.ptr());
    return image;
  }

  py::object attachment() {
    const std::uint64_t place = decoder_.reference(std::numeric_limits<std::size_t>::max());
    while (auto entry = handle_queue_ != nullptr ? handle_queue_->pop() : std::nullopt) {
      handles_[entry->label] = std::move(entry->handle);
    }
    if (!handles_[place]) {
      throw std::system_error(std::make_error_code(std::errc::too_many_files_open),
                              "ringloader could not receive the descriptor of a shared tensor");
    }
    return py::cast(Attachment{place, std::move(handles_[place])});
  }

  py::object again() {
    const py::object& object = named_[decoder_.reference(named_.size())];
    if (!object) throw CorruptBatch("a value contains itself");
    if (std::ranges::find(images_, object.ptr()) != images_.end()) images_.push_back(object.ptr());
    return object;
  }

  engine::Decoder decoder_;
  engine::SampleReader* sample_ = nullptr;  // Null for a batch.
  py::handle make_image_;
  std::vector<PyObject*> images_;
  std::vector<py::object> storages_;
  std::vector<py::object> named_;
  const ipc::HandleQueue* handle_queue_ = nullptr;
  std::map<std::uint64_t, ipc::Handle> handles_;
};

}  // namespace

py::object decode(const engine::Payload& payload) {
  if (engine::Decoder(payload).tag() != Tag::kOpaque) return Builder(payload).value();
  return callbacks.loads(*decode_pickled(payload));
}

std::pair<py::object, std::size_t> decode_sample(engine::SampleReader reader,
                                                 py::handle make_image) {
  Builder builder(reader, make_image);
  if (engine::Decoder(reader.payload(), engine::Mode::kSample).tag() == Tag::kOpaque) {
    return {sample_callbacks.loads(*builder.pickle_and_leaves()), 0};
  }
  py::object sample = builder.value();
  return {std::move(sample), builder.images()};
}

py::tuple decode_pickled(const engine::Payload& payload) {
  return Builder(payload).pickle_and_leaves();
}

}  // namespace ringloader::python
