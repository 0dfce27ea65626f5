// The engine's diagnosis and table for a `ringloader.Stats`, and what the report of a run needs.
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <mutex>

#include "figures.hpp"
#include "python.hpp"
#include "ringloader/diagnosis/diagnosis.hpp"
#include "ringloader/ipc/file.hpp"
#include "ringloader/ipc/signals.hpp"

namespace ringloader::python {
namespace {

using engine::Cause;
using engine::Diagnosis;
using engine::Figures;

template <typename Entry, typename First>
std::vector<Entry> entries_in(py::handle pairs) {
  std::vector<Entry> entries;
  for (auto& [first, text] : pairs.cast<std::vector<std::pair<First, std::string>>>()) {
    entries.push_back({std::move(first), std::move(text)});
  }
  return entries;
}

// Keys are given as text.
Figures figures_in(const py::dict& fields) {
  Figures figures;
  const auto read = [&]<typename T>(const char* name, T& field) { field = fields[name].cast<T>(); };
  for_each_measured(figures, read);
  read("pin_route", figures.pin_route);
  read("cores", figures.cores);
  figures.slowest = entries_in<Figures::Slow, double>(fields["slowest"]);
  figures.slowest_samples = entries_in<Figures::Slow, double>(fields["slowest_samples"]);
  figures.bad_samples = entries_in<Figures::BadSample, std::string>(fields["bad_samples"]);
  const py::object traits = fields["traits"];
  figures.has_workers = !traits.contains("no workers");
  figures.is_stream = traits.contains("stream");
  figures.persistent_workers = traits.contains("persistent_workers");
  figures.times_samples = !traits.contains("__getitems__");
  return figures;
}

// Appending alone is not atomic on Windows or on a network's file system.
void append_to_file(const std::filesystem::path& path, const py::bytes& bytes) {
  const engine::ByteSpan data = bytes_in(bytes);
  without_gil([&] {
    ipc::File file = ipc::File::open_to_write(path);
    const std::scoped_lock lock(file);
    file.write(file.size(), data);
  });
}

constinit py::handle last_words;

void say_last_words() {
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE gil = PyGILState_Ensure();
  Py_XDECREF(PyObject_CallNoArgs(last_words.ptr()));
  PyErr_Clear();
  PyGILState_Release(gil);
}

}  // namespace

void bind_diagnosis(py::module_& module) {
  py::enum_<Cause>(module, "Cause")
      .value("NONE", Cause::kNone)
      .value("FEW_SHARDS", Cause::kFewShards)
      .value("SLOW_SAMPLE", Cause::kSlowSample)
      .value("FIRST_START", Cause::kFirstStart)
      .value("EPOCH_START", Cause::kEpochStart)
      .value("IDLE_WORKERS", Cause::kIdleWorkers)
      .value("SENDING", Cause::kSending)
      .value("COLLATING", Cause::kCollating)
      .value("STORAGE", Cause::kStorage)
      .value("SPARE_CORES", Cause::kSpareCores)
      .value("SATURATED_CORES", Cause::kSaturatedCores)
      .value("SAMPLER", Cause::kSampler)
      .value("CHEAP_BATCHES", Cause::kCheapBatches);

  py::class_<Diagnosis>(module, "Diagnosis")
      .def_readonly("cause", &Diagnosis::cause)
      .def_readonly("finding", &Diagnosis::finding)
      .def_readonly("workers", &Diagnosis::workers);

  module.attr("MOST_WORKERS_ADVISED") = engine::kMostWorkersAdvised;
  module.def("diagnose", [](const py::dict& fields) { return diagnose(figures_in(fields)); });
  module.def("table_of", [](const py::dict& fields) {
    py::list rows;
    for (const auto& [name, value] : table_of(figures_in(fields))) {
      rows.append(py::make_tuple(name, value));
    }
    return rows;
  });
  module.def("format_size", &engine::format_size);
  module.def("append_to_file", &append_to_file);
  module.def("enforce_termination", [](py::object function) {
    const bool is_given = !function.is_none();
    if (is_given) last_words = function.release();
    ipc::enforce_termination(is_given ? say_last_words : nullptr);
  });
}

}  // namespace ringloader::python
