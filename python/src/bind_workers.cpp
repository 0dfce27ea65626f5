// The parent's side of one worker, and the messages that it sends.
#include <pybind11/stl.h>

#include "python.hpp"
#include "ringloader/ipc/signals.hpp"
#include "ringloader/workers/parent/worker.hpp"

namespace ringloader::python {
namespace {

using engine::Lifecycle;
using engine::Worker;

void bind_messages(py::module_& module) {
  py::class_<engine::Start>(module, "Start")
      .def_readonly("index", &engine::Start::index)
      .def_readonly("workers", &engine::Start::workers)
      .def_readonly("base_seed", &engine::Start::base_seed);
  py::class_<engine::BeginEpoch>(module, "BeginEpoch")
      .def_readonly("seeds", &engine::BeginEpoch::seeds);
  py::class_<engine::LoadAhead>(module, "LoadAhead")
      .def_readonly("seeds", &engine::LoadAhead::seeds);
  py::class_<engine::Release>(module, "Release").def_readonly("stay", &engine::Release::stay);
  py::class_<engine::Inspect>(module, "Inspect").def(py::init<>());
  const py::class_<engine::Rewind> rewind(module, "Rewind");
  const py::class_<engine::HandOver> hand_over(module, "HandOver");
}

template <Lifecycle::State state>
bool is_in(const Worker& worker) {
  return worker.lifecycle().state() == state;
}

}  // namespace

void bind_workers(py::module_& module) {
  bind_messages(module);
  module.def("private_memory", &ipc::private_memory);
  module.def("spare_private_memory", &ipc::spare_private_memory);
  py::class_<Worker, std::shared_ptr<Worker>>(module, "Worker")
      .def(py::init(&Worker::create))
      .def_property_readonly("child_end",
                             [](const Worker& self) { return self.child_end().native(); })
      .def_property_readonly("dead", &Worker::dead)
      .def_property_readonly("joined", &Worker::joined)
      .def_property_readonly("idle", &is_in<Lifecycle::State::kIdle>)
      .def_property_readonly("stopping", &is_in<Lifecycle::State::kStopping>)
      .def("started", &Worker::started)
      .def("share", &Worker::share)
      .def("park", &Worker::park)
      .def("claim", &Worker::claim)
      .def("terminate", &Worker::terminate)
      .def("stop", [](Worker& self, double seconds) { self.stop(deadline_in(seconds)); })
      // The callback of a weak reference, which a forked child may collect too.
      .def("forbid_reuse",
           [](Worker& self, py::handle /*reference*/) {
             if (!self.inherited()) self.forbid_reuse();
           })
      .def("await_release",
           [](Worker& self, double seconds) {
             const std::uint64_t job = self.lifecycle().job();
             kWaiting.until(deadline_in(seconds),
                            [&](auto... limits) { return self.await_release(job, limits...); });
             return self.lifecycle().has_released(job);
           })
      .def("await_exit",
           [](Worker& self) {
             kWaiting.until(ipc::kNever,
                            [&](auto... limits) { return self.await_exit(limits...); });
           })
      .def("read_stack", [](const Worker& self) {
        std::string stack;
        without_gil([&] { stack = self.read_stack(); });
        return py::bytes(stack);
      });

  module.def("with_signals_held",
             [](const py::function& start) { ipc::with_signals_held([&] { start(); }); });
  module.attr("STOP_SECONDS") = std::chrono::duration<double>(engine::kStopTimeout).count();
  module.attr("GRACE_SECONDS") = std::chrono::duration<double>(engine::kGracePeriod).count();
}

}  // namespace ringloader::python
