#include "decode.hpp"

#include <limits>
#include <map>
#include <system_error>

#include "arrays.hpp"
#include "encode.hpp"
#include "ringloader/batch/decoder.hpp"
#include "ringloader/ipc/handle_queue.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

using engine::CorruptBatch;
using engine::Tag;

// An unpickled array of up to this size owns its memory, and so can be resized.
constexpr std::size_t kMostOwned = 1000;

class Builder {
 public:
  explicit Builder(const engine::Payload& payload)
      : decoder_(payload),
        storages_(payload.storages.size()),
        handle_queue_(payload.handles.get()) {}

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
        return tensor();
      case Tag::kArray:
        return array();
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
    if (!is_numeric(layout.header.element.dtype))
      throw CorruptBatch("an array has an unknown dtype");
    const py::dtype dtype(static_cast<int>(layout.header.element.dtype));
    if (static_cast<std::size_t>(dtype.itemsize()) != view.item_size) {
      throw CorruptBatch("a dtype has the wrong size");
    }
    const engine::Storage& storage = decoder_.storage(layout);
    if (storage.size > kMostOwned) {
      return py::array(dtype, view.shape, view.strides, view.data, keeper_of(storage));
    }
    if (view.reach() != view.dense_size()) throw CorruptBatch("an array is not packed");
    py::array copy(dtype, view.shape, view.strides);
    if (view.reach() > 0) std::memcpy(copy.mutable_data(), view.data, view.reach());
    return copy;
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
    return object;
  }

  engine::Decoder decoder_;
  std::vector<py::object> storages_;
  std::vector<py::object> named_;
  const ipc::HandleQueue* handle_queue_;
  std::map<std::uint64_t, ipc::Handle> handles_;
};

}  // namespace

py::object decode(const engine::Payload& payload) {
  if (engine::Decoder(payload).tag() != Tag::kOpaque) return Builder(payload).value();
  return callbacks.loads(*decode_pickled(payload));
}

py::tuple decode_pickled(const engine::Payload& payload) {
  return Builder(payload).pickle_and_leaves();
}

}  // namespace ringloader::python
