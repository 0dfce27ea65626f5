#include "pinning.hpp"

#include <pybind11/stl.h>

#include "decode.hpp"
#include "ringloader/pinning/device_guard.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

PyObject* object_in(const std::shared_ptr<void>& owner) {
  return static_cast<PyObject*>(owner.get());
}

// A worker sends each batch as the first item of a tuple.
engine::Pinner::Builder builder_of(py::object pin) {
  return [pin = own(std::move(pin))](const engine::Payload& payload) {
    const py::gil_scoped_acquire gil;
    const py::list sent(decode(payload));
    sent[0] = py::handle(object_in(pin))(sent[0]);
    return own(py::tuple(sent));
  };
}

// Python makes this thread's state under the GIL, and keeps it for the thread's life. A native
// thread would make its own without the GIL, and a fork at that moment deadlocks the child before
// Python 3.10.15 and 3.11.10 (python/cpython#112275). `_thread` runs no bytecode, unlike
// `threading`, so no signal handler can raise while the thread starts or ends.
std::future<void> start_python_thread(std::function<void()> body) {
  const auto ended = std::make_shared<std::promise<void>>();
  std::future<void> result = ended->get_future();
  const py::cpp_function run([ended, body = std::move(body)]() mutable {
    without_gil(std::exchange(body, nullptr));
    ended->set_value();
  });
  py::module_::import("_thread").attr("start_new_thread")(run, py::tuple());
  return result;
}

// Torch's native test of the current stream. Python code would show in profiles and tracebacks at
// any point of the program, and torch.compile would try to compile it.
constinit py::handle is_capturing;

int fence_if_requested(void* /*unused*/) {
  try {
    engine::DeviceGuard& guard = engine::DeviceGuard::instance();
    if (guard.take_request() && !is_capturing().cast<bool>()) guard.fence();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The context is broken, which the program's own next call reports.
  }
  return 0;
}

// Python runs a pending call on its main thread, between two bytecodes.
void request_fence() {
  Py_AddPendingCall(fence_if_requested, nullptr);
}

}  // namespace

engine::Pinner::Options pinning_options(py::handle pinning) {
  if (!is_capturing) {
    is_capturing = py::object(pinning.attr("is_capturing")).release();
    const py::cpp_function stop(
        [] { without_gil([] { engine::DeviceGuard::instance().stop(); }); });
    py::module_::import("atexit").attr("register")(stop);
  }
  return {.cuda_device = pinning.attr("cuda_device").cast<std::optional<int>>(),
          .build = builder_of(pinning.attr("pin")),
          .start_thread = start_python_thread,
          .request_fence = request_fence,
          .on_main_thread = pinning.attr("on_main_thread").cast<bool>()};
}

py::object open_batch(const engine::Payload& payload) {
  if (!payload.built) return decode(payload);
  return py::reinterpret_borrow<py::object>(object_in(payload.built));
}

void bind_pinning(py::module_& module) {
  py::class_<engine::Pinner, std::shared_ptr<engine::Pinner>>(module, "Pinner")
      .def_property_readonly("needs_fence", &engine::Pinner::needs_fence)
      .def("fence", &engine::Pinner::fence)
      .def("switch_guard_off", &engine::Pinner::switch_guard_off)
      .def("take_warning", &engine::Pinner::take_warning);
}

}  // namespace ringloader::python
