// Tells, in a few nanoseconds for each, whether containers still hold the objects that they held.
// ringloader._cache.edits and _inspect.guard make the entries, and keep those objects alive.
#include <algorithm>
#include <cstring>

#include "python.hpp"

namespace ringloader::python {
namespace {

/// An entry is a tuple that begins with its kind, its target, what was saved, and a detail.
enum EntryKind : long {
  kReferents,  ///< A list of what the target shows to the garbage collector.
  kItems,      ///< A dict's keys and values in turn, or a list's items.
  kRow,        ///< A list's items, of which only the one at the index is compared.
  kVariable,   ///< A list of the value that a dict has for the detail, if it has one.
  kMemory,     ///< A buffer's bytes. If the detail is a row's size, only that row is compared.
  kResult,     ///< What a call of the target returns.
  kGroup,      ///< The target lists entries for dicts. They are compared only after an edit of some
               ///< such dict, and a list saves how many edits there had been.
};

// Python tells of the edits from 3.12 on.
constinit std::int64_t edits_of_watched_dicts = 0;

// False if edits of the dict will not be counted. An instance's own dict can change unannounced.
bool count_edits_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX >= 0x030C0000
  static const int watcher =
      PyDict_AddWatcher([](PyDict_WatchEvent, PyObject*, PyObject*, PyObject*) {
        ++edits_of_watched_dicts;
        return 0;
      });
  if (watcher >= 0 && PyDict_Watch(watcher, dict) == 0) {
    return reinterpret_cast<PyDictObject*>(dict)->ma_values == nullptr;
  }
  PyErr_Clear();
#endif
  return false;
}

std::span<PyObject*> items_of_list(PyObject* list) {
  return {PySequence_Fast_ITEMS(list), static_cast<std::size_t>(PyList_GET_SIZE(list))};
}

bool has_same_referents(PyObject* target, std::span<PyObject*> saved) {
  const auto visit = [](PyObject* referent, void* rest) {
    auto& left = *static_cast<std::span<PyObject*>*>(rest);
    if (left.empty() || left.front() != referent) return 1;
    left = left.subspan(1);
    return 0;
  };
  return Py_TYPE(target)->tp_traverse(target, visit, &saved) == 0 && saved.empty();
}

bool has_same_items(PyObject* target, std::span<PyObject*> saved) {
  if (PyList_Check(target)) return std::ranges::equal(items_of_list(target), saved);
  if (2 * static_cast<std::size_t>(PyDict_GET_SIZE(target)) != saved.size()) return false;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(target, &at, &key, &value) != 0; saved = saved.subspan(2)) {
    if (key != saved[0] || value != saved[1]) return false;
  }
  return true;
}

bool has_same_memory(PyObject* target, PyObject* saved, Py_ssize_t row, Py_ssize_t index) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(target, &buffer, PyBUF_SIMPLE) != 0) {
    PyErr_Clear();
    return false;
  }
  const Py_ssize_t start = std::min(row * index, buffer.len);
  const Py_ssize_t size = row > 0 ? std::min(row, buffer.len - start) : buffer.len;
  const bool is_same = buffer.len == PyBytes_GET_SIZE(saved) &&
                       (size == 0 || std::memcmp(static_cast<const char*>(buffer.buf) + start,
                                                 PyBytes_AS_STRING(saved) + start,
                                                 static_cast<std::size_t>(size)) == 0);
  PyBuffer_Release(&buffer);
  return is_same;
}

bool still_holds(PyObject* entry, Py_ssize_t index);

bool group_holds(PyObject* entries, PyObject* saved) {
  const std::int64_t edits = edits_of_watched_dicts;
  if (small_int(PyList_GET_ITEM(saved, 0)) == edits) return true;
  bool is_counted = true;
  for (PyObject* entry : items_of_list(entries)) {
    if (!still_holds(entry, 0)) return false;
    is_counted = is_counted && count_edits_of(PyTuple_GET_ITEM(entry, 1));
  }
  if (is_counted) PyList_SetItem(saved, 0, py::int_(edits).release().ptr());
  return true;
}

bool still_holds(PyObject* entry, Py_ssize_t index) {
  PyObject* const target = PyTuple_GET_ITEM(entry, 1);
  PyObject* const saved = PyTuple_GET_ITEM(entry, 2);
  PyObject* const detail = PyTuple_GET_ITEM(entry, 3);
  switch (PyLong_AsLong(PyTuple_GET_ITEM(entry, 0))) {
    case kReferents:
      return has_same_referents(target, items_of_list(saved));
    case kItems:
      return has_same_items(target, items_of_list(saved));
    case kRow:
      return PyList_GET_SIZE(target) == PyList_GET_SIZE(saved) &&
             (index >= PyList_GET_SIZE(saved) ||
              PyList_GET_ITEM(target, index) == PyList_GET_ITEM(saved, index));
    case kVariable:
      return PyDict_GetItem(target, detail) ==
             (PyList_GET_SIZE(saved) > 0 ? PyList_GET_ITEM(saved, 0) : nullptr);
    case kMemory:
      return has_same_memory(target, saved, PyLong_AsSsize_t(detail), index);
    case kGroup:
      return group_holds(target, saved);
    default:
      return checked(PyObject_CallNoArgs(target)).equal(py::handle(saved));
  }
}

}  // namespace

void bind_edits(py::module_& module) {
  module.attr("REFERENTS") = static_cast<long>(kReferents);
  module.attr("ITEMS") = static_cast<long>(kItems);
  module.attr("ROW") = static_cast<long>(kRow);
  module.attr("VARIABLE") = static_cast<long>(kVariable);
  module.attr("MEMORY") = static_cast<long>(kMemory);
  module.attr("RESULT") = static_cast<long>(kResult);
  module.attr("GROUP") = static_cast<long>(kGroup);
  module.def("first_edited", [](const py::list& entries, py::ssize_t index, py::ssize_t first) {
    for (py::ssize_t at = first; at < PyList_GET_SIZE(entries.ptr()); ++at) {
      const auto entry = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(entries.ptr(), at));
      if (!still_holds(entry.ptr(), index)) return at;
    }
    return py::ssize_t{-1};
  });
}

}  // namespace ringloader::python
