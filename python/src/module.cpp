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
    const int number = error.code().default_error_condition().value();
    PyErr_SetObject(PyExc_OSError, py::make_tuple(number, text).ptr());
  }
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.doc() = "ringloader's engine. Nothing here is public.";
  py::register_local_exception_translator(translate_os_error);
  bind_batches(module);
  bind_segments(module);
  bind_images(module);
  bind_worker_loop(module);
  bind_workers(module);
  bind_pipeline(module);
}

}  // namespace ringloader::python
