// What a loader keeps from epoch to epoch.
#include <pybind11/stl.h>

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

// The fields of a Stats, but that each slow sample is (seconds, request, place, is_first).
py::dict stats_of(const LoaderHistory& history) {
  const engine::Stats stats = history.stats();
  py::list slowest;
  for (const auto& [time, request] : stats.slowest) {
    slowest.append(py::make_tuple(seconds(time), from_request(request)));
  }
  py::list samples;
  for (const auto& [time, request, place, is_first] : stats.slowest_samples) {
    samples.append(py::make_tuple(seconds(time), from_request(request), place, is_first));
  }
  py::list batches;
  py::list first_fetches;
  for (const auto& worker : stats.by_worker) {
    batches.append(worker.batches);
    first_fetches.append(seconds(worker.first_fetch));
  }
  const std::array<const char*, 3> routes{nullptr, "staged", "direct"};
  using py::literals::operator""_a;
  py::dict fields(
      "batches"_a = stats.batches, "bytes"_a = stats.bytes, "epochs"_a = stats.epochs,
      "wait_seconds"_a = seconds(stats.waited), "compute_seconds"_a = seconds(stats.computed),
      "start_seconds"_a = seconds(stats.starts),
      "first_start_seconds"_a = seconds(stats.first_start), "slowest"_a = slowest,
      "slowest_samples"_a = samples, "worker_batches"_a = py::tuple(batches),
      "first_fetch_seconds"_a = py::tuple(first_fetches), "restarts"_a = stats.restarts,
      "prefetch_hits"_a = stats.prefetch_hits, "prefetch_misses"_a = stats.prefetch_misses,
      "pin_route"_a = routes.at(static_cast<std::size_t>(stats.pin_route)),
      "ring_bytes"_a = stats.memory.in_use + stats.memory.idle,
      "ring_bytes_in_use"_a = stats.memory.in_use);
  for (const auto& [name, time] : engine::kStages) {
    fields[py::str(std::string(name) + "_seconds")] = seconds(stats.workers.*time);
  }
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
