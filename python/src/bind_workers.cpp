#include <pybind11/stl.h>

#include "decode.hpp"
#include "encode.hpp"
#include "python.hpp"
#include "ringloader/ipc/this_process.hpp"
#include "ringloader/workers/parent/worker.hpp"

namespace ringloader::python {
namespace {

using engine::Status;
using engine::Worker;

// Whether `wait` ended in time. Ctrl-C raises.
template <auto wait>
bool await(Worker& worker, double seconds) {
  const ipc::Deadline deadline = deadline_in(seconds);
  auto cause = ipc::Woken::Cause::kInterrupt;
  while (cause == ipc::Woken::Cause::kInterrupt) {
    run_signal_handlers();
    without_gil([&] { cause = (worker.*wait)(deadline, ipc::Interruptible::kYes); });
  }
  return cause == ipc::Woken::Cause::kReady;
}

}  // namespace

void bind_workers(py::module_& module) {
  py::class_<Worker, std::shared_ptr<Worker>>(module, "Worker")
      .def(py::init(&Worker::create))
      .def_property_readonly("child_end",
                             [](const Worker& self) { return self.child_end().native(); })
      .def("started", &Worker::started)
      .def("control",
           [](Worker& self, py::handle message) {
             self.control(std::make_shared<const engine::Bytes>(
                 engine::flatten(encode(message, Sharing::kCopy).draft)));
           })
      .def("share", &Worker::share)
      .def("abandon", &Worker::abandon)
      .def("await_idle", &await<&Worker::await_idle>)
      .def("take_answer",
           [](Worker& self) -> py::object {
             const auto answer = self.take_answer();
             if (!answer || answer->failure || answer->status != Status::kDone) return py::none();
             return decode(answer->payload);
           })
      .def("stop", [](Worker& self, double seconds) { self.stop(deadline_in(seconds)); })
      .def("await_exit", &await<&Worker::await_exit>)
      .def_property_readonly("dead", &Worker::dead)
      .def_property_readonly("joined", &Worker::joined)
      .def("read_stack", [](const Worker& self) {
        std::string stack;
        without_gil([&] { stack = self.read_stack(); });
        return py::bytes(stack);
      });

  module.attr("HURRY_SECONDS") = std::chrono::duration<double>(engine::kStopTimeout).count();
  module.def("hold_interrupts", &ipc::hold_interrupts);
}

}  // namespace ringloader::python
