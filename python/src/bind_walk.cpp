// What the walk over a program's objects needs to be quick, or cannot do from Python.
#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "python.hpp"
#include "ringloader/ipc/mapped_regions.hpp"

namespace ringloader::python {
namespace {

/// Pairs of a type whose instances are plain values, and the function that gives their str or
/// bytes.
using ValueTypes = py::tuple;

/// Spells out the plain data in a list, tuple, dict or set as bytes that are the same in every
/// process, and lists the rest. It calls no method that a subclass may have replaced.
class ContainerReader {
 public:
  static constexpr Py_ssize_t kMostInlineItems = 64;
  static constexpr Py_ssize_t kMostInlineBytes = 4096;
  static constexpr std::size_t kChunk = std::size_t{1} << 16;

  ContainerReader(py::object write, std::size_t depth, const ValueTypes& values)
      : write_(std::move(write)), depth_(depth), values_(values) {}

  py::list read(py::handle container) && {
    add_items(container);
    flush();
    return std::move(others_);
  }

 private:
  /// An item's place in its container: its key in a dict, or else its index.
  struct Key {
    py::handle object;
    Py_ssize_t index = 0;
  };

  template <typename Number>
  void add_number(char tag, Number number) {
    text_.push_back(tag);
    text_.append(reinterpret_cast<const char*>(&number), sizeof(number));
  }

  void add_bytes(char tag, const void* data, Py_ssize_t size) {
    add_number(tag, size);
    if (!write_.is_none()) {
      text_.append(static_cast<const char*>(data), static_cast<std::size_t>(size));
    }
  }

  bool add_scalar(PyObject* value) {
    if (PyUnicode_CheckExact(value) && PyUnicode_GetLength(value) <= kMostInlineBytes) {
      const auto width = static_cast<char>(PyUnicode_KIND(value));
      add_bytes(width, PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value) * width);
    } else if (const auto number = small_int(value)) {
      add_number('i', *number);
    } else if (PyFloat_CheckExact(value)) {
      add_number('f', PyFloat_AS_DOUBLE(value));
    } else if (value == Py_None || PyBool_Check(value)) {
      add_number(value == Py_None ? 'n' : '?', value == Py_True);
    } else if (PyBytes_CheckExact(value) && PyBytes_GET_SIZE(value) <= kMostInlineBytes) {
      add_bytes('b', PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
    } else {
      return false;
    }
    return true;
  }

  bool add_value(py::handle value) {
    for (Py_ssize_t row = 0; row < PyTuple_GET_SIZE(values_.ptr()); ++row) {
      PyObject* pair = PyTuple_GET_ITEM(values_.ptr(), row);
      if (!py::type::handle_of(value).is(py::handle(PyTuple_GetItem(pair, 0)))) continue;
      add_number('v', row);
      return write_.is_none() || add_scalar(py::handle(PyTuple_GetItem(pair, 1))(value).ptr());
    }
    return false;
  }

  bool add_nested(py::handle value) {
    PyObject* raw = value.ptr();
    const char tag = PyTuple_CheckExact(raw)  ? '('
                     : PyList_CheckExact(raw) ? '['
                     : PyDict_CheckExact(raw) ? '{'
                                              : '\0';
    if (tag == '\0' || keys_.size() > depth_ || PyObject_Size(raw) > kMostInlineItems) return false;
    text_.push_back(tag);
    add_items(value);
    return true;
  }

  void add_item(Key key, PyObject* borrowed) {
    if (add_scalar(borrowed)) return;
    // From here Python code may run, and another thread may then edit the container.
    const auto item = py::reinterpret_borrow<py::object>(borrowed);
    keys_.push_back(key);
    if (!add_nested(item) && !add_value(item)) {
      text_.push_back('*');
      py::tuple path(keys_.size());
      for (std::size_t at = 0; at < keys_.size(); ++at) {
        const auto& [object, index] = keys_[at];
        path[at] = object ? py::reinterpret_borrow<py::object>(object) : py::int_(index);
      }
      others_.append(py::make_tuple(path, item));
    }
    keys_.pop_back();
  }

  void add_items(py::handle container) {
    PyObject* raw = container.ptr();
    if (PyDict_Check(raw)) {
      PyObject *key = nullptr, *value = nullptr;
      for (Py_ssize_t at = 0; PyDict_Next(raw, &at, &key, &value) != 0; flush_if_full()) {
        const auto held_key = py::reinterpret_borrow<py::object>(key);
        const auto held_value = py::reinterpret_borrow<py::object>(value);
        add_item({Py_Ellipsis}, key);
        add_item({key}, value);
      }
    } else if (PyAnySet_Check(raw)) {
      add_set(raw);
    } else if (PyList_Check(raw) || PyTuple_Check(raw)) {
      for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(raw); ++at, flush_if_full()) {
        add_item({{}, at}, PySequence_Fast_GET_ITEM(raw, at));
      }
    } else {
      throw py::type_error("not a list, tuple, dict or set");
    }
    text_.push_back(')');
  }

  // A set's order differs between processes, so its items are sorted by their spelling.
  void add_set(PyObject* set) {
    std::vector<std::string> items;
    for (const py::handle item : checked(PySet_Type.tp_iter(set))) {
      add_item({Py_Ellipsis}, item.ptr());
      items.push_back(std::exchange(text_, {}));
    }
    if (others_.empty()) std::sort(items.begin(), items.end());
    for (const std::string& item : items) {
      text_ += item;
      flush_if_full();
    }
  }

  void flush_if_full() {
    if (keys_.empty() && text_.size() >= kChunk) flush();
  }

  void flush() {
    if (!write_.is_none()) write_(py::bytes(text_));
    text_.clear();
  }

  py::object write_;
  std::size_t depth_;  ///< How many levels of small containers are spelled out.
  const ValueTypes& values_;
  std::string text_;
  std::vector<Key> keys_;
  py::list others_;
};

}  // namespace

void bind_walk(py::module_& module) {
  module.def("read_container", [](py::handle container, py::object write, std::size_t depth,
                                  const ValueTypes& values) {
    return ContainerReader(std::move(write), depth, values).read(container);
  });
  module.def("instance_dict", [](py::handle object) {
    return checked(PyObject_GenericGetDict(object.ptr(), nullptr));
  });
  module.def("mapped_regions", [] {
    py::list rows;
    for (const ipc::MappedRegion& region : ipc::mapped_regions()) {
      const std::u8string name = region.file.u8string();
      const py::bytes file(reinterpret_cast<const char*>(name.data()), name.size());
      rows.append(py::make_tuple(region.begin, region.end, region.shared, region.writable, file,
                                 region.offset));
    }
    return rows;
  });
}

}  // namespace ringloader::python
