// The clocks of the loop: what they ask the device, and that of a loader with no workers.
#include <pybind11/stl.h>

#include <array>

#include "batch_memory.hpp"
#include "device_queue.hpp"
#include "python.hpp"
#include "requests.hpp"
#include "ringloader/ipc/fork.hpp"
#include "ringloader/pipeline/local_clock.hpp"

namespace ringloader::python {
namespace {

using engine::LocalClock;

constinit py::handle device_queue_type;

class PythonDeviceQueue final : public engine::DeviceQueue {
 public:
  bool mark_end() override { return queue_.attr("mark_end")().cast<bool>(); }
  bool mark_if_drained() override { return queue_.attr("mark_if_drained")().cast<bool>(); }

  std::optional<Duration> idle_time() override {
    const auto seconds = queue_.attr("idle_seconds")().cast<std::optional<double>>();
    if (!seconds) return std::nullopt;
    return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(*seconds));
  }

 private:
  py::object queue_ = device_queue_type();
};

// Keys that stay in the loop's process may be anything, and pickling them could fail or have
// effects. So what is no plain value stands in the statistics as the name of its type.
py::object plain_keys(py::handle keys, int depth = 0) {
  PyObject* value = keys.ptr();
  if (keys.is_none() || small_int(value) || PyUnicode_CheckExact(value) ||
      PyFloat_CheckExact(value) || PyRange_Check(value) || is_leaf(keys, Sharing::kCopy)) {
    return py::reinterpret_borrow<py::object>(keys);
  }
  if ((PyList_CheckExact(value) || PyTuple_CheckExact(value)) && depth < 4) {
    py::list items;
    for (const py::handle item : keys) items.append(plain_keys(item, depth + 1));
    return PyList_CheckExact(value) ? py::object(items) : py::tuple(items);
  }
  const std::string type = Py_TYPE(value)->tp_name;
  if (type.starts_with("numpy.int") || type.starts_with("numpy.uint")) {
    return checked(PyNumber_Index(value));
  }
  return py::str("<" + type + ">");
}

LocalClock& clock_in(PyObject* capsule) {
  return **static_cast<std::shared_ptr<LocalClock>*>(PyCapsule_GetPointer(capsule, nullptr));
}

template <typename Work>
PyObject* translating_errors(const Work& work) {
  try {
    return work();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// These three are called for each batch, so they do without pybind11's dispatch.
PyObject* next_request(PyObject* self, PyObject* requests) {
  return translating_errors([&]() -> PyObject* {
    if (PyIter_Check(requests) == 0) throw py::type_error("the sampler has given no iterator");
    LocalClock& clock = clock_in(self);
    clock.enter();
    PyObject* request = PyIter_Next(requests);
    if (request != nullptr) clock.begin_batch();
    if (request == nullptr && PyErr_Occurred() == nullptr) PyErr_SetNone(PyExc_StopIteration);
    return request;
  });
}

PyObject* end_fetching(PyObject* self, PyObject* /*unused*/) {
  clock_in(self).lap(&engine::Timing::fetch);
  return py::none().release().ptr();
}

PyObject* end_batch(PyObject* self, PyObject* keys) {
  return translating_errors([&] {
    clock_in(self).leave([&] { return to_request(plain_keys(keys)); });
    return py::none().release().ptr();
  });
}

py::list time_locally(BatchMemory& memory, std::shared_ptr<engine::LoaderHistory> history,
                      bool loads_on_threads) {
  static std::array<PyMethodDef, 3> methods{{{"next_request", next_request, METH_O, nullptr},
                                             {"end_fetching", end_fetching, METH_NOARGS, nullptr},
                                             {"end_batch", end_batch, METH_O, nullptr}}};
  using Shared = std::shared_ptr<LocalClock>;
  const auto clock =
      std::make_shared<LocalClock>(std::move(history), make_device_queue(), loads_on_threads);
  memory.time_with(clock);
  const py::capsule self(new Shared(clock), [](void* held) { delete static_cast<Shared*>(held); });
  py::list functions;
  for (PyMethodDef& method : methods)
    functions.append(checked(PyCFunction_New(&method, self.ptr())));
  return functions;
}

}  // namespace

// A forked child must not destroy its parent's events.
std::shared_ptr<engine::DeviceQueue> make_device_queue() {
  return device_queue_type ? ipc::make_process_local<PythonDeviceQueue>() : nullptr;
}

void bind_clocks(py::module_& module) {
  module.def("set_device_queue", [](py::type type) { device_queue_type = type.release(); });
  module.def("time_locally", &time_locally);
}

}  // namespace ringloader::python
