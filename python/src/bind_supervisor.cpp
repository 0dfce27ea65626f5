// The supervisor, with an EpochRunner as its front end. Each call is given that runner, so that the
// module holds no reference to it, and the garbage collector sees any cycle through it.
#include <pybind11/stl.h>

#include "device_queue.hpp"
#include "pinning.hpp"
#include "python.hpp"
#include "requests.hpp"
#include "ringloader/pipeline/loop_clock.hpp"
#include "ringloader/supervisor/supervisor.hpp"

namespace ringloader::python {
namespace {

using engine::Request;
using engine::Result;
using engine::Status;
using engine::Supervisor;
using Event = Supervisor::Event;

py::object answer_of(const std::optional<Result>& answer) {
  const bool given = answer && !answer->failure && answer->status == Status::kDone;
  return given ? decode(answer->payload) : py::none();
}

std::vector<Request> to_requests(const py::list& values) {
  std::vector<Request> requests;
  for (const py::handle value : values) requests.push_back(to_request(value));
  return requests;
}

class RunnerFrontEnd : public engine::FrontEnd, engine::Launcher {
 public:
  explicit RunnerFrontEnd(py::handle runner) : runner_(runner) {}

  Launcher& launcher() override { return *this; }
  Request next_request() override {
    static const py::handle name = checked(PyUnicode_InternFromString("requests")).release();
    return next_of(runner_.attr(name));
  }
  Request guess_request() override { return next_of(runner_.attr("guesses")); }
  void warn(const std::string& text) override { runner_.attr("warn")(text); }

  std::string describe(const Request& request) override {
    return runner_.attr("describe")(from_request(request)).cast<std::string>();
  }

  // The encoding of a value also shows how many references there were to its parts.
  bool is_same(const Request& one, const Request& other) override {
    return *one == *other || *to_request(from_request(one)) == *to_request(from_request(other));
  }

  engine::Pipeline::Options pipeline_options() override {
    const auto [workers, window, in_order, any_worker, pinning] =
        runner_.attr("pipeline_options")()
            .cast<std::tuple<std::size_t, std::size_t, bool, bool, py::object>>();
    engine::Pipeline::Options options{{workers, window, in_order, any_worker}, {}};
    if (!pinning.is_none()) options.pinning = pinning_options(pinning);
    return options;
  }

 private:
  static Request next_of(const py::object& iterator) {
    const auto request = py::reinterpret_steal<py::object>(PyIter_Next(iterator.ptr()));
    if (!request && PyErr_Occurred() != nullptr) throw py::error_already_set();
    return request ? to_request(request) : nullptr;
  }

  py::object group(const char* method) const { return runner_.attr("group").attr(method); }
  int reap(std::size_t index) override { return group("reap")(index).cast<int>(); }

  std::shared_ptr<engine::Worker> launch(std::size_t index) override {
    return group("launch")(index).cast<std::shared_ptr<engine::Worker>>();
  }

  Request setup(std::size_t index, const std::optional<Result>& handed_over) override {
    return to_request(group("setup")(index, answer_of(handed_over)));
  }

  py::handle runner_;
};

bool is_from_handler(const py::error_already_set& error) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  const py::module_ signals = py::module_::import("ringloader._signals");
  return signals.attr("is_from_handler")(error.value()).cast<bool>();
}

// The fields of a Delivery: number, batch, error, note, exhausted, bad_samples and findings.
py::tuple fields_of(const Result& result) {
  const auto unpack = [&]() -> py::tuple {
    if (result.failure) std::rethrow_exception(result.failure);
    if (result.status >= Status::kSkipped) throw engine::CorruptBatch("it was skipped");
    return open_batch(result.payload);
  };
  const std::uint64_t number = result.batch.value().number;
  try {
    try {
      const py::tuple sent = unpack();
      const py::object value = sent[0];
      const bool failed = result.status == Status::kFailed;
      return py::make_tuple(number, failed ? py::none() : value, failed ? value : py::none(),
                            sent[1], result.status == Status::kExhausted, sent[2], sent[3]);
    } catch (...) {  // A call through pybind11 translates it.
      return py::cpp_function(
          [thrown = std::current_exception()] { std::rethrow_exception(thrown); })();
    }
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) || is_from_handler(error)) throw;
    const py::none none;
    return py::make_tuple(number, none, error.value(), none, false, none, none);
  }
}

// A batch is always either here or in `ready`, so an interrupt loses none.
class PythonSupervisor {
 public:
  PythonSupervisor(std::size_t workers, std::uint64_t base_seed, bool persistent, bool reusable,
                   std::shared_ptr<engine::SeedPlan> seeds,
                   const std::shared_ptr<engine::LoaderHistory>& history, py::type delivery_type)
      : history_(history),
        delivery_type_(std::move(delivery_type)),
        supervisor_(ipc::make_process_local<Supervisor>(
            Supervisor::Options{workers, base_seed, persistent, reusable, kWaiting},
            std::move(seeds), history)) {}

  bool inherited() const { return origin_.inherited(); }

  Supervisor& own() {
    if (inherited()) {
      throw std::runtime_error(
          "this DataLoader iterator belongs to the process that forked this one: call iter() "
          "again");
    }
    return *supervisor_;
  }

  std::optional<bool> begin_epoch(py::handle runner, py::handle plan) {
    Supervisor::Epoch epoch{.arguments = to_requests(plan.attr("arguments"))};
    const auto read = [&]<typename T>(const char* name, T& field) {
      field = plan.attr(name).cast<T>();
    };
    read("seeds", epoch.seeds);
    read("max_restarts", epoch.max_restarts);
    read("timeout", epoch.timeout);
    read("first_number", epoch.first_number);
    read("first_worker", epoch.first_worker);
    read("sampler_ends_for_good", epoch.sampler_ends_for_good);
    if (!plan.attr("guesses").is_none()) read("next_seeds", epoch.load_ahead.emplace().seeds);
    RunnerFrontEnd front_end(runner);
    undecoded_.reset();
    clock_.begin_epoch();
    return own().begin_epoch(front_end, std::move(epoch));
  }

  // Sees to it that `ready` holds a batch, and advances the sampler for it. Or returns why not.
  std::optional<Event> fill(py::handle runner, const py::list& ready) {
    RunnerFrontEnd front_end(runner);
    Supervisor& supervisor = own();
    clock_.enter();
    if (ready.empty() && !undecoded_) {
      Event event = supervisor.next(front_end);
      if (event.kind != Event::Kind::kReady) return event;
      undecoded_ = std::move(event.delivery.result);
    }
    if (ready.empty()) append_to(ready);
    supervisor.advance(front_end);
    clock_.leave(*history_);
    return std::nullopt;
  }

  void look_ahead(const py::list& ready) {
    if (auto delivery = undecoded_ ? std::nullopt : own().take_ready()) {
      undecoded_ = std::move(delivery->result);
      append_to(ready);
    }
  }

 private:
  // Through tuple's own constructor, since a signal handler can run in any Python code.
  void append_to(py::list ready) {
    const py::tuple arguments = py::make_tuple(fields_of(undecoded_.value()));
    auto* type = reinterpret_cast<PyTypeObject*>(delivery_type_.ptr());
    ready.append(checked(PyTuple_Type.tp_new(type, arguments.ptr(), nullptr)));
    undecoded_.reset();
  }

  ipc::Origin origin_;
  std::shared_ptr<engine::LoaderHistory> history_;
  py::type delivery_type_;
  std::shared_ptr<Supervisor> supervisor_;
  std::optional<Result> undecoded_;
  engine::LoopClock clock_{make_device_queue()};
};

template <auto method>
auto with_runner(PythonSupervisor& self, py::handle runner) {
  RunnerFrontEnd front_end(runner);
  return (self.own().*method)(front_end);
}

}  // namespace

void bind_supervisor(py::module_& module) {
  py::enum_<Event::Kind>(module, "EventKind")
      .value("READY", Event::Kind::kReady)
      .value("END", Event::Kind::kEnd)
      .value("DEATH", Event::Kind::kDeath)
      .value("TIMEOUT", Event::Kind::kTimeout)
      .value("CLOSED", Event::Kind::kClosed);

  py::class_<Event>(module, "Event")
      .def_readonly("kind", &Event::kind)
      .def_readonly("message", &Event::message)
      .def_property_readonly("worker", [](const Event& event) { return event.delivery.worker; });

  using Self = PythonSupervisor;
  py::class_<Self>(module, "Supervisor")
      .def(py::init<std::size_t, std::uint64_t, bool, bool, std::shared_ptr<engine::SeedPlan>,
                    const std::shared_ptr<engine::LoaderHistory>&, py::type>())
      .def_property_readonly("inherited", &Self::inherited)
      .def_property_readonly("running",
                             [](Self& self) { return !self.inherited() && self.own().running(); })
      .def_property_readonly("in_flight", [](Self& self) { return self.own().in_flight(); })
      .def_property_readonly("pinner", [](Self& self) { return self.own().pinner(); })
      .def("start", &with_runner<&Supervisor::start>)
      .def("reconfigure", &with_runner<&Supervisor::reconfigure>)
      .def("drain", &with_runner<&Supervisor::drain>)
      .def("hand_over", &with_runner<&Supervisor::hand_over>)
      .def("await_answers", &with_runner<&Supervisor::await_answers>)
      .def("begin_epoch", &Self::begin_epoch)
      .def("drop_guess", [](Self& self) { self.own().drop_guess(); })
      .def("fill", &Self::fill)
      .def("look_ahead", &Self::look_ahead)
      .def("broadcast",
           [](Self& self, const engine::Inspect& message, const py::list& requests) {
             self.own().broadcast(message, to_requests(requests));
           })
      .def("answers",
           [](Self& self) {
             py::list answers;
             for (const auto& answer : self.own().answers()) answers.append(answer_of(answer));
             return answers;
           })
      .def("close", [](Self& self, Event::Kind outcome) { self.own().close(outcome); });
}

}  // namespace ringloader::python
