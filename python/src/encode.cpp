#include "encode.hpp"

#include <unordered_map>

#include "arrays.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

using engine::Mode;
using engine::Tag;

// A string this long is sent once, however often it occurs.
constexpr Py_ssize_t kLeastNamedText = 64;

engine::ByteSpan span_of(const char* data, Py_ssize_t size) {
  return {reinterpret_cast<const std::byte*>(data), static_cast<std::size_t>(size)};
}

bool is_stacked(py::handle value) {
  return PyCapsule_IsValid(value.ptr(), Stacked::kName) != 0;
}

bool is_attachment(py::handle value) {
  static const py::handle type = py::type::handle_of<Attachment>();
  return py::type::handle_of(value).is(type);
}

// In a sample, a tensor with a gradient or with attributes is pickled around a bare one.
bool is_bare(py::handle tensor, const TorchApi::Plain& plain) {
  return !plain.requires_grad && py::len(tensor.attr("__dict__")) == 0;
}

// Each method returns false, and leaves the body unusable, where a value has no tag.
class Walk {
 public:
  explicit Walk(Sharing sharing, Mode mode = Mode::kBatch)
      : sharing_(sharing), is_sample_(mode == Mode::kSample), encoder_(mode) {}

  void opaque(const py::bytes& pickle) {
    const std::string_view text = pickle;
    encoder_.blob(Tag::kOpaque, std::as_bytes(std::span(text)));
  }

  bool value(PyObject* object, std::size_t depth = 0) {
    if (scalar(object)) return true;
    const bool is_text = PyUnicode_CheckExact(object) || PyBytes_CheckExact(object);
    if (Py_REFCNT(object) == 1 || (is_text && PyObject_Length(object) < kLeastNamedText)) {
      return unnamed(object, depth);
    }

    const auto [entry, is_new] = names_.try_emplace(object, Named{names_.size()});
    Named& named = entry->second;
    if (is_new) {
      encoder_.tag(Tag::kNamed);
      named.complete = unnamed(object, depth);
    } else {
      encoder_.counted(Tag::kAgain, named.number);
    }
    return named.complete;
  }

  Encoded finish() { return {encoder_.finish(), std::move(sources_)}; }

 private:
  struct Named {
    std::size_t number;
    bool complete = false;  // If it comes again before then, it contains itself.
  };

  bool scalar(PyObject* object) {
    if (object == Py_None) {
      encoder_.tag(Tag::kNone);
    } else if (PyBool_Check(object)) {
      encoder_.tag(object == Py_True ? Tag::kTrue : Tag::kFalse);
    } else if (PyFloat_CheckExact(object)) {
      encoder_.real(PyFloat_AS_DOUBLE(object));
    } else if (const auto number = small_int(object)) {
      encoder_.integer(*number);
    } else {
      return false;
    }
    return true;
  }

  bool unnamed(PyObject* object, std::size_t depth) {
    if (PyUnicode_CheckExact(object)) return text(object);
    if (PyBytes_CheckExact(object)) {
      encoder_.blob(Tag::kBytes, span_of(PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object)));
      return true;
    }
    if (depth >= engine::kMaxDepth) return false;
    if (PyList_CheckExact(object)) return indices(object) || items(Tag::kList, object, depth);
    if (PyTuple_CheckExact(object)) return items(Tag::kTuple, object, depth);
    if (PyDict_CheckExact(object)) return dict(object, depth);
    const TorchApi* torch = TorchApi::if_imported();
    if (torch != nullptr && torch->is_tensor(object)) return tensor(*torch, object);
    if (is_sample_) return array(object) || image(object);
    if (is_stacked(object)) return stacked(object);
    return array(object) || attachment(object);
  }

  bool text(PyObject* object) {
    Py_ssize_t size = 0;
    const char* utf8 = PyUnicode_AsUTF8AndSize(object, &size);
    if (utf8 == nullptr) {  // Lone surrogates, as in odd file names.
      PyErr_Clear();
      return false;
    }
    encoder_.blob(Tag::kText, span_of(utf8, size));
    return true;
  }

  bool indices(PyObject* list) {
    const auto numbers = small_ints(list);
    if (numbers) encoder_.indices(*numbers);
    return numbers.has_value();
  }

  bool items(Tag tag, PyObject* sequence, std::size_t depth) {
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(sequence);
    encoder_.counted(tag, static_cast<std::size_t>(size));
    for (Py_ssize_t index = 0; index < size; ++index) {
      if (PySequence_Fast_GET_SIZE(sequence) != size ||
          !value(PySequence_Fast_GET_ITEM(sequence, index), depth + 1)) {
        return false;
      }
    }
    return true;
  }

  bool dict(PyObject* object, std::size_t depth) {
    Py_ssize_t left = PyDict_GET_SIZE(object);
    encoder_.counted(Tag::kDict, static_cast<std::size_t>(left));
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &item) != 0; --left) {
      if (!value(key, depth + 1) || !value(item, depth + 1)) return false;
    }
    return left == 0;
  }

  bool tensor(const TorchApi& torch, py::handle object) {
    const auto plain = torch.plain(object);
    if (!plain || (is_sample_ && !is_bare(object, *plain))) return false;
    const py::object& storage = sources_.emplace_back(torch.storage(object));
    if (sharing_ == Sharing::kKeep && torch.is_shared(storage)) return false;
    engine::View view = torch.view(object, *plain);
    const engine::ByteSpan bytes = torch.bytes(storage);
    if (view.reach() > 0 && (bytes.data() == nullptr || view.data < bytes.data() ||
                             view.data + view.reach() > bytes.data() + bytes.size())) {
      throw py::value_error("a tensor reaches outside its storage, which has been freed or shrunk");
    }
    const std::uint32_t dtype = is_sample_ ? torch.dtype(plain->dtype).stored_code : plain->dtype;
    encoder_.tensor({dtype, plain->requires_grad ? kRequiresGrad : 0}, std::move(view),
                    {storage.ptr(), bytes});
    return true;
  }

  bool stacked(py::handle object) {
    sources_.push_back(py::reinterpret_borrow<py::object>(object));
    const auto& tensor =
        *static_cast<const Stacked*>(PyCapsule_GetPointer(object.ptr(), Stacked::kName));
    encoder_.tensor({tensor.dtype}, tensor.view,
                    {&tensor, {tensor.memory.data, tensor.memory.size}});
    return true;
  }

  bool attachment(py::handle object) {
    if (!is_attachment(object)) return false;
    encoder_.counted(Tag::kHandle, object.cast<const Attachment&>().place);
    return true;
  }

  bool array(py::handle object) {
    auto plain = plain_array(object);
    if (!plain && is_sample_) plain = raw_array(object);
    if (!plain) return false;
    const std::uint32_t flags = is_sample_ && !plain->writeable() ? kReadOnly : 0;
    encoder_.array({static_cast<std::uint32_t>(plain->dtype().num()), flags}, view_of(*plain));
    sources_.push_back(*plain);
    return true;
  }

  bool image(py::handle object) {
    const py::object packed = sample_callbacks.pack_image(object);
    if (packed.is_none()) return false;
    const auto [description, pixels] = packed.cast<std::pair<py::bytes, py::array>>();
    encoder_.tag(Tag::kImage);
    opaque(description);
    encoder_.pixels({static_cast<std::uint32_t>(pixels.dtype().num()), kReadOnly}, view_of(pixels));
    sources_.push_back(pixels);
    return true;
  }

  Sharing sharing_;
  bool is_sample_;
  engine::Encoder encoder_;
  std::vector<py::object> sources_;
  std::unordered_map<PyObject*, Named> names_;
};

Encoded encode_pickled(const py::bytes& pickle, const py::list& leaves, Mode mode) {
  Walk walk(Sharing::kCopy, mode);
  walk.opaque(pickle);
  if (!walk.value(leaves.ptr())) throw py::value_error("a tensor changed while it was being sent");
  return walk.finish();
}

}  // namespace

Encoded encode(py::handle value, Sharing sharing) {
  if (Walk walk(sharing); walk.value(value.ptr())) return walk.finish();
  const py::tuple pickled = callbacks.dumps(value, sharing == Sharing::kKeep);
  return encode_pickled(pickled[0], pickled[1]);
}

Encoded encode_pickled(const py::bytes& pickle, const py::list& leaves) {
  return encode_pickled(pickle, leaves, Mode::kBatch);
}

Encoded encode_sample(py::handle sample) {
  if (Walk walk(Sharing::kCopy, Mode::kSample); walk.value(sample.ptr())) return walk.finish();
  const py::tuple pickled = sample_callbacks.dumps(sample);
  return encode_pickled(pickled[0], pickled[1], Mode::kSample);
}

bool is_sample_leaf(py::handle value) {
  const TorchApi* torch = TorchApi::if_imported();
  if (const auto plain = torch != nullptr ? torch->plain(value) : std::nullopt) {
    return is_bare(value, *plain);
  }
  return plain_array(value) || raw_array(value);
}

bool is_leaf(py::handle value, Sharing sharing) {
  const TorchApi* torch = TorchApi::if_imported();
  if (torch != nullptr && torch->plain(value)) {
    return sharing == Sharing::kCopy || !torch->is_shared(torch->storage(value));
  }
  return is_stacked(value) || plain_array(value).has_value() || is_attachment(value);
}

}  // namespace ringloader::python
