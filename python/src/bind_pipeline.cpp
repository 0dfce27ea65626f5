#include <pybind11/stl.h>

#include "decode.hpp"
#include "encode.hpp"
#include "python.hpp"
#include "ringloader/pipeline/loop_clock.hpp"
#include "ringloader/pipeline/pipeline.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

using engine::LoaderHistory;
using engine::Pipeline;
using Event = Pipeline::Event;

// The exceptions by which next() reports anything but a batch. ringloader._workers.runner words
// them.
struct Signals {
  py::handle task_failed;
  py::handle worker_died;
  py::handle timed_out;
  py::handle closed;
};

constinit Signals signals{};

[[noreturn]] void raise(py::handle type, const py::tuple& arguments = py::tuple()) {
  PyErr_SetObject(type.ptr(), arguments.ptr());
  throw py::error_already_set();
}

py::object request_of(const engine::Request& request) {
  return request ? decode(engine::unflatten(*request)) : py::none();
}

// `allocate` takes a list of sizes and returns pinned byte tensors. Its caller keeps it alive.
engine::Pinner::Allocator pinned_allocator(py::handle allocate) {
  return [allocate](const std::vector<std::size_t>& sizes, bool on_pin_thread) {
    const py::gil_scoped_acquire gil;
    std::vector<engine::Storage> storages;
    for (const py::handle tensor : allocate(sizes, on_pin_thread)) {
      const TorchApi& torch = TorchApi::get();
      const engine::ByteSpan bytes = torch.bytes(torch.storage(tensor));
      storages.push_back({const_cast<std::byte*>(bytes.data()), bytes.size(),
                          own_pinned(py::reinterpret_borrow<py::object>(tensor))});
    }
    return storages;
  };
}

// The engine's pipeline, with a Python iterator as its sampler. The caller holds that iterator, so
// that the garbage collector sees a cycle through it.
class PythonPipeline {
 public:
  PythonPipeline(std::vector<std::shared_ptr<engine::Worker>> workers,
                 std::shared_ptr<LoaderHistory> history, std::size_t window, bool in_order,
                 bool any_worker, std::size_t max_restarts, py::object allocate_pinned,
                 std::optional<int> cuda_device)
      : history_(std::move(history)), allocate_pinned_(std::move(allocate_pinned)) {
    Pipeline::Options options{{workers.size(), window, in_order, any_worker}, max_restarts, {}};
    if (!allocate_pinned_.is_none()) {
      options.pinning = {pinned_allocator(allocate_pinned_), cuda_device};
    }
    pipeline_ = Pipeline::start(std::move(workers), std::move(options), history_);
  }
  PythonPipeline(const PythonPipeline&) = delete;
  ~PythonPipeline() { close(); }

  void begin_epoch(const py::iterator& requests, std::uint64_t first_number,
                   std::size_t first_worker) {
    clock_.begin_epoch();
    delivered_ = first_number;
    own().begin_epoch(first_number, first_worker);
    refill(requests);
  }

  void refill(const py::iterator& requests) {
    while (own().take_credit()) {
      const auto request = py::reinterpret_steal<py::object>(PyIter_Next(requests.ptr()));
      if (request) {
        pipeline_->submit(std::make_shared<const engine::Bytes>(
            engine::flatten(encode(request, Sharing::kCopy).draft)));
      } else if (PyErr_Occurred() != nullptr) {
        throw py::error_already_set();
      }
    }
  }

  py::object next(const py::iterator& requests, double timeout) {
    clock_.enter();
    const Event event = await(requests, timeout);
    if (event.kind == Event::Kind::kBatch) {
      ++delivered_;
      refill(requests);
    }
    py::object batch = open(event);
    clock_.leave(*history_);
    return batch;
  }

  // A list of the next batch, if that needs no waiting. The sampler is not advanced for it.
  py::list take_ready() {
    py::list ready;
    if (const Event event = own().poll(); event.kind == Event::Kind::kBatch) {
      ++delivered_;
      ready.append(open(event));
    }
    return ready;
  }

  // How far the epoch has come, counting batches that were errors.
  std::uint64_t delivered() const { return delivered_; }

  py::tuple incident() {
    engine::Incident incident = own().incident();
    return py::make_tuple(incident, request_of(incident.loading));
  }

  void close() {
    if (!origin_.inherited()) without_gil([&] { pipeline_->close(); });
  }

  Pipeline& own() {
    if (origin_.inherited()) {
      throw std::runtime_error(
          "this DataLoader iterator belongs to the process that forked this one: call iter() "
          "again");
    }
    return *pipeline_;
  }

 private:
  Event await(const py::iterator& requests, double timeout) {
    std::optional<ipc::Deadline> deadline;
    for (Event event = own().poll();;) {
      if (event.kind == Event::Kind::kCredit) {
        refill(requests);
      } else if (event.kind != Event::Kind::kInterrupt &&
                 (event.kind != Event::Kind::kTimeout || deadline)) {
        return event;
      }
      run_signal_handlers();
      if (!deadline) deadline = deadline_in(timeout);
      without_gil([&] { event = pipeline_->next(*deadline, ipc::Interruptible::kYes); });
    }
  }

  static py::object open(const Event& event) {
    if (event.kind == Event::Kind::kEnd) raise(PyExc_StopIteration);
    if (event.kind == Event::Kind::kDeath) raise(signals.worker_died);
    if (event.kind == Event::Kind::kTimeout) raise(signals.timed_out);
    if (event.kind == Event::Kind::kClosed) raise(signals.closed);
    const engine::Result& result = event.delivery.result;
    if (result.failure) std::rethrow_exception(result.failure);
    if (result.status == engine::Status::kDone) return decode(result.payload);
    if (result.status != engine::Status::kFailed) throw engine::CorruptBatch("it was skipped");
    raise(signals.task_failed, py::make_tuple(decode(result.payload)));
  }

  ipc::Origin origin_;
  std::shared_ptr<LoaderHistory> history_;
  py::object allocate_pinned_;
  std::shared_ptr<Pipeline> pipeline_;
  engine::LoopClock clock_;
  std::uint64_t delivered_ = 0;
};

py::dict stats_of(const LoaderHistory& history) {
  const engine::Stats stats = history.stats();
  const auto seconds = [](std::uint64_t nanoseconds) {
    return static_cast<double>(nanoseconds) / 1e9;
  };
  py::list slowest;
  for (const auto& [time, request] : stats.slowest) {
    slowest.append(py::make_tuple(seconds(time), request_of(request)));
  }
  const std::array<const char*, 3> routes{nullptr, "staged", "direct"};
  using py::literals::operator""_a;
  return py::dict("batches"_a = stats.batches, "bytes"_a = stats.bytes,
                  "wait_seconds"_a = seconds(stats.waited),
                  "compute_seconds"_a = seconds(stats.computed),
                  "fetch_seconds"_a = seconds(stats.workers.fetch),
                  "collate_seconds"_a = seconds(stats.workers.collate),
                  "send_seconds"_a = seconds(stats.workers.send),
                  "idle_seconds"_a = seconds(stats.workers.idle), "slowest"_a = slowest,
                  "restarts"_a = stats.restarts,
                  "pin_route"_a = routes.at(static_cast<std::size_t>(stats.pin_route)),
                  "ring_bytes"_a = stats.memory.in_use + stats.memory.idle,
                  "ring_bytes_in_use"_a = stats.memory.in_use);
}

}  // namespace

void bind_pipeline(py::module_& module) {
  const auto add_signal = [&](const char* name) {
    return py::exception<Signals>(module, name).release();
  };
  signals = {add_signal("TaskFailed"), add_signal("WorkerDied"), add_signal("TimedOut"),
             add_signal("Closed")};

  py::class_<LoaderHistory, std::shared_ptr<LoaderHistory>>(module, "LoaderHistory")
      .def(py::init([] { return ipc::make_process_local<LoaderHistory>(); }))
      .def("stats", &stats_of)
      .def("rest", [](LoaderHistory& self) { self.sizer()->release(); });

  py::class_<engine::Incident>(module, "Incident")
      .def_readonly("index", &engine::Incident::index)
      .def("describe_death", &engine::describe_death)
      .def("describe_timeout", &engine::describe_timeout);

  py::class_<engine::Pinner>(module, "Pinner")
      .def_property_readonly("needs_fence", &engine::Pinner::needs_fence)
      .def("fence", &engine::Pinner::fence)
      .def("take_warning", &engine::Pinner::take_warning);

  using Self = PythonPipeline;
  py::class_<Self>(module, "Pipeline")
      .def(py::init<std::vector<std::shared_ptr<engine::Worker>>, std::shared_ptr<LoaderHistory>,
                    std::size_t, bool, bool, std::size_t, py::object, std::optional<int>>())
      .def("begin_epoch", &Self::begin_epoch)
      .def("abandon_epoch", [](Self& self) { self.own().abandon_epoch(); })
      .def("next", &Self::next)
      .def("take_ready", &Self::take_ready)
      .def("refill", &Self::refill)
      .def("finished", [](Self& self) { return self.own().finished(); })
      .def_property_readonly("delivered", &Self::delivered)
      .def("incident", &Self::incident)
      .def("spend_restart", [](Self& self) { return self.own().spend_restart(); })
      .def("replace",
           [](Self& self, std::size_t index, std::shared_ptr<engine::Worker> worker) {
             self.own().replace(index, std::move(worker));
           })
      .def_property_readonly("pinner", [](Self& self) { return self.own().pinner(); })
      .def("close", &Self::close);
}

}  // namespace ringloader::python
