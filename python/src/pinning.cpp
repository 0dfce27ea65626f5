#include "pinning.hpp"

#include <pybind11/stl.h>

#include "torch_api.hpp"

namespace ringloader::python {
namespace {

// `allocate` takes a list of sizes and returns pinned byte tensors.
engine::Pinner::Allocator pinned_allocator(py::object function) {
  return [owner = own_pinned(std::move(function))](const std::vector<std::size_t>& sizes,
                                                   bool on_pin_thread) {
    const py::gil_scoped_acquire gil;
    const py::handle allocate(static_cast<PyObject*>(owner.get()));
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

}  // namespace

engine::Pinner::Options pinning_options(py::handle pinning) {
  return {pinned_allocator(pinning.attr("allocate")),
          pinning.attr("cuda_device").cast<std::optional<int>>()};
}

void bind_pinning(py::module_& module) {
  py::class_<engine::Pinner, std::shared_ptr<engine::Pinner>>(module, "Pinner")
      .def_property_readonly("needs_fence", &engine::Pinner::needs_fence)
      .def("fence", &engine::Pinner::fence)
      .def("take_warning", &engine::Pinner::take_warning);
}

}  // namespace ringloader::python
