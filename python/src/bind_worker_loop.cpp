#include <pybind11/stl.h>

#include "decode.hpp"
#include "encode.hpp"
#include "python.hpp"
#include "ringloader/workers/child/worker_loop.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

using engine::Status;
using engine::Timing;
using engine::WorkerLoop;

WorkerLoop& join(ipc::ProcessId parent, ipc::NativeHandle channel, py::function read_stack) {
  return WorkerLoop::join(parent, ipc::Handle::inherit(channel),
                          [read = read_stack.release()]() -> std::string {
                            const py::gil_scoped_acquire gil;
                            try {
                              return read().cast<std::string>();
                            } catch (const py::error_already_set& error) {
                              return error.what();
                            }
                          });
}

py::object claim_storage(WorkerLoop& loop, std::size_t size, bool zeroed) {
  if (!loop.slot().is_open()) return py::none();
  const engine::Storage memory = loop.slot().claim(engine::times(1, size));
  if (zeroed) std::memset(memory.data, 0, size);
  return TorchApi::get().make_storage(memory);
}

}  // namespace

void bind_worker_loop(py::module_& module) {
  py::enum_<Status>(module, "Status")
      .value("DONE", Status::kDone)
      .value("FAILED", Status::kFailed)
      .value("EXHAUSTED", Status::kExhausted)
      .value("SKIPPED", Status::kSkipped);

  py::class_<WorkerLoop::Job>(module, "Task")
      .def_property_readonly(
          "is_control",
          [](const WorkerLoop::Job& job) { return job.kind == engine::TaskKind::kControl; })
      .def_readonly("number", &WorkerLoop::Job::number)
      .def("request", [](const WorkerLoop::Job& job) { return decode(job.request); });

  py::class_<WorkerLoop, std::unique_ptr<WorkerLoop, py::nodelete>>(module, "WorkerLoop")
      .def_static("join", &join, py::return_value_policy::reference)
      .def("next",
           [](WorkerLoop& self) {
             std::optional<WorkerLoop::Job> job;
             without_gil([&] { job = self.next(); });
             return job;
           })
      .def("fetched", [](WorkerLoop& self) { self.lap(&Timing::fetch); })
      .def("claim_storage", &claim_storage)
      .def("attach",
           [](WorkerLoop& self, ipc::NativeHandle handle) -> std::optional<Attachment> {
             const auto place = self.slot().attach(handle);
             return place ? std::optional(Attachment{*place, {}}) : std::nullopt;
           })
      .def("pack",
           [](WorkerLoop& self, py::handle batch) {
             self.lap(&Timing::collate);
             Encoded encoded = encode(batch, Sharing::kKeep);
             self.slot().pack(std::move(encoded.draft));
           })
      .def("publish", &WorkerLoop::publish)
      .def("take_segment", &WorkerLoop::take_segment);
}

}  // namespace ringloader::python
