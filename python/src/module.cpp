#include <system_error>

#include "python.hpp"

namespace ringloader::python {
namespace {

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 sets the signature.
void translate_os_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    // Windows words its errors in the local code page.
    const py::object text = checked(PyUnicode_DecodeLocale(error.what(), "surrogateescape"));
    const std::error_code code = error.code();
    const int number = code.default_error_condition().value();
    py::tuple arguments = py::make_tuple(number, text);
    if (code.category() == std::system_category() && py::hasattr(PyExc_OSError, "winerror")) {
      arguments = py::make_tuple(number, text, py::none(), code.value());
    }
    PyErr_SetObject(PyExc_OSError, arguments.ptr());
  }
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.doc() = "ringloader's engine. Nothing here is public.";
  // The module has a C++ runtime of its own, so no exception may go on to torch's translators.
  py::register_local_exception_translator(py::detail::translate_exception);
  py::register_local_exception_translator(translate_os_error);
  bind_batches(module);
  bind_segments(module);
  bind_cache(module);
  bind_packed_job(module);
  bind_worker_loop(module);
  bind_workers(module);
  bind_history(module);
  bind_clocks(module);
  bind_diagnosis(module);
  bind_images(module);
  bind_draws(module);
  bind_pinning(module);
  bind_supervisor(module);
  bind_walk(module);
}

}  // namespace ringloader::python
