#include <pybind11/stl.h>

#include "decode.hpp"
#include "encode.hpp"
#include "python.hpp"
#include "ringloader/ipc/open_files.hpp"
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

// It is decoded apart from next(), since that can fail. A process has one loop.
engine::Payload current_request;

// Returns the number of a batch, or any other message, or None when the worker is to exit.
py::object next_task(WorkerLoop& loop) {
  std::optional<WorkerLoop::Job> job;
  without_gil([&] { job = loop.next(); });
  if (!job) return py::none();
  current_request = std::move(job->request);
  const auto* fetch = std::get_if<engine::Fetch>(&job->message);
  return fetch != nullptr ? py::int_(fetch->number) : py::cast(job->message);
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
      .value("SKIPPED", Status::kSkipped)
      .value("LEAVING", Status::kLeaving);

  py::class_<WorkerLoop, std::unique_ptr<WorkerLoop, py::nodelete>>(module, "WorkerLoop")
      .def_static("join", &join, py::return_value_policy::reference)
      .def("next", &next_task)
      .def("request", [](WorkerLoop& /*self*/) { return decode(current_request); })
      .def("fetched", [](WorkerLoop& self) { self.timer().lap(&Timing::fetch); })
      .def("claim_storage", &claim_storage)
      .def("attach",
           [](WorkerLoop& self, ipc::NativeHandle handle) -> std::optional<Attachment> {
             const auto place = self.slot().attach(handle);
             return place ? std::optional(Attachment{*place, {}}) : std::nullopt;
           })
      .def("pack",
           [](WorkerLoop& self, py::handle batch) {
             self.timer().lap(&Timing::collate);
             Encoded encoded = encode(batch, Sharing::kKeep);
             const bool pickled = engine::Tag(encoded.draft.body.front()) == engine::Tag::kOpaque;
             self.slot().pack(std::move(encoded.draft));
             return pickled;
           })
      .def("cancelled", &WorkerLoop::cancelled)
      .def("await_stop", [](WorkerLoop& self) { without_gil([&] { self.await_stop(); }); })
      .def("close_files", &WorkerLoop::close_files)
      .def("publish", &WorkerLoop::publish)
      .def("take_segment", &WorkerLoop::take_segment);
  module.def("open_files", &ipc::open_files);
}

}  // namespace ringloader::python
