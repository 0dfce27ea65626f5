// What a loader keeps from epoch to epoch.
#include <pybind11/stl.h>

#include "figures.hpp"
#include "python.hpp"
#include "requests.hpp"
#include "ringloader/pipeline/history.hpp"
#include "ringloader/supervisor/seeds.hpp"

namespace ringloader::python {
namespace {

using engine::BatchSeeds;
using engine::LoaderHistory;
using engine::SeedPlan;

double seconds(std::uint64_t nanoseconds) {
  return static_cast<double>(nanoseconds) / 1e9;
}

// Fields of a Stats, but that each slow sample is (seconds, request, place).
py::dict stats_of(const LoaderHistory& history) {
  const engine::Stats stats = history.stats();
  engine::Figures figures = figures_of(stats, [](const auto&...) { return std::string(); });
  py::dict fields;
  for_each_measured(figures, [&](const char* name, const auto& value) {
    const py::object field = py::cast(value);
    fields[name] = py::isinstance<py::list>(field) ? py::object(py::tuple(field)) : field;
  });
  py::list slowest;
  for (const auto& [time, request] : stats.slowest) {
    slowest.append(py::make_tuple(seconds(time), from_request(request)));
  }
  py::list samples;
  for (const auto& sample : stats.slowest_samples) {
    samples.append(
        py::make_tuple(seconds(sample.time), from_request(sample.request), sample.place));
  }
  fields["slowest"] = slowest;
  fields["slowest_samples"] = samples;
  fields["pin_route"] =
      figures.pin_route.empty() ? py::object(py::none()) : py::str(figures.pin_route);
  fields["has_workers"] = figures.has_workers;
  return fields;
}

}  // namespace

void bind_history(py::module_& module) {
  py::class_<LoaderHistory, std::shared_ptr<LoaderHistory>>(module, "LoaderHistory")
      .def(py::init([] { return ipc::make_process_local<LoaderHistory>(); }))
      .def("stats", &stats_of)
      .def("record_epoch",
           [](LoaderHistory& self, std::int64_t nanoseconds, std::size_t workers) {
             self.record_epoch(std::chrono::nanoseconds(nanoseconds), workers);
           })
      .def("rest", [](LoaderHistory& self) { self.sizer()->release(); });

  py::class_<BatchSeeds>(module, "BatchSeeds")
      .def(py::init<std::uint64_t, bool, bool>())
      .def_readonly("by_keys", &BatchSeeds::by_keys)
      .def("of", [](const BatchSeeds& self, std::uint64_t number, std::string_view keys) {
        return self.of(number, std::as_bytes(std::span(keys)));
      });

  py::class_<SeedPlan, std::shared_ptr<SeedPlan>>(module, "SeedPlan")
      .def(py::init<>())
      .def_readwrite("run_seed", &SeedPlan::run_seed)
      .def_readwrite("epochs", &SeedPlan::epochs)
      .def_readwrite("generation", &SeedPlan::generation)
      .def("renew", &SeedPlan::renew)
      .def("resume", &SeedPlan::resume)
      .def("peek_epoch", &SeedPlan::peek_epoch)
      .def("begin_epoch", &SeedPlan::begin_epoch);
  module.def("has_several_ranks", &engine::has_several_ranks);
}

}  // namespace ringloader::python
