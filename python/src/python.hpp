// Small things that every part of the binding needs.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <exception>
#include <optional>
#include <vector>

#include "ringloader/batch/bytes.hpp"
#include "ringloader/supervisor/waiting.hpp"

namespace ringloader::python {

namespace py = pybind11;

/// Takes over a new reference from the C API, where null means that an exception is set.
inline py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

/// Runs `work` with the GIL released. Unlike py::gil_scoped_release it does not retake the GIL in a
/// destructor, where the end that Python gives a daemon thread at exit would abort the process.
template <typename Work>
void without_gil(const Work& work) {
  std::exception_ptr failure;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (failure) std::rethrow_exception(failure);
}

/// Waits release the GIL, and a signal handler's exception ends them.
inline constexpr engine::Waiting kWaiting{[](const auto& work) { without_gil(work); },
                                          [] {
                                            if (PyErr_CheckSignals() != 0)
                                              throw py::error_already_set();
                                          }};

/// Infinity, or anything like it, is never.
inline ipc::Deadline deadline_in(double seconds) {
  if (seconds > 1e9) return ipc::kNever;
  return ipc::Clock::now() +
         std::chrono::duration_cast<ipc::Clock::duration>(std::chrono::duration<double>(seconds));
}

/// Set if `value` is exactly an int, and fits.
inline std::optional<std::int64_t> small_int(PyObject* value) {
  if (!PyLong_CheckExact(value)) return std::nullopt;
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow == 0 ? std::optional(number) : std::nullopt;
}

/// The same for all the items of a list. It spares the making of an optional for each, which costs
/// GCC's code more than the reading does.
inline std::optional<std::vector<std::int64_t>> small_ints(PyObject* list) {
  const std::span items(PySequence_Fast_ITEMS(list),
                        static_cast<std::size_t>(PyList_GET_SIZE(list)));
  if (!std::ranges::all_of(items, [](PyObject* item) { return PyLong_CheckExact(item); })) {
    return std::nullopt;
  }
  std::vector<std::int64_t> numbers(items.size());
  for (std::size_t index = 0; index < items.size(); ++index) {
    int overflow = 0;
    numbers[index] = PyLong_AsLongLongAndOverflow(items[index], &overflow);
    if (overflow != 0) return std::nullopt;
  }
  return numbers;
}

inline py::bytes to_bytes(engine::ByteSpan bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline engine::ByteSpan bytes_in(const py::bytes& bytes) {
  return std::as_bytes(std::span(static_cast<std::string_view>(bytes)));
}

/// The functions of the package that the module calls. They live as long as the process.
struct Callbacks {
  py::handle dumps;         ///< Pickles a value, and returns the pickle and its leaves.
  py::handle loads;         ///< The reverse.
  py::handle import_torch;  ///< Returns the module that describes torch's tensors.
};

inline constinit Callbacks callbacks{};

void bind_batches(py::module_& module);
void bind_cache(py::module_& module);
void bind_clocks(py::module_& module);
void bind_diagnosis(py::module_& module);
void bind_disk(py::module_& module);
void bind_draws(py::module_& module);
void bind_edits(py::module_& module);
void bind_history(py::module_& module);
void bind_images(py::module_& module);
void bind_packed_job(py::module_& module);
void bind_pinning(py::module_& module);
void bind_supervisor(py::module_& module);
void bind_segments(py::module_& module);
void bind_walk(py::module_& module);
void bind_worker_loop(py::module_& module);
void bind_workers(py::module_& module);

}  // namespace ringloader::python
