#include "python.hpp"
#include "ringloader/ipc/available_memory.hpp"
#include "ringloader/ipc/segment.hpp"

namespace ringloader::python {
namespace {

struct Memory {
  ipc::Mapping mapping;
  bool writable;
};

}  // namespace

void bind_segments(py::module_& module) {
  module.def("available_memory", &ipc::available_memory);

  py::class_<Memory>(module, "Memory", py::buffer_protocol()).def_buffer([](const Memory& memory) {
    return py::buffer_info(reinterpret_cast<std::uint8_t*>(memory.mapping.data()),
                           static_cast<py::ssize_t>(memory.mapping.size()), !memory.writable);
  });

  py::class_<ipc::Segment>(module, "Segment")
      .def(py::init(&ipc::Segment::create))
      .def_static("open", &ipc::Segment::open)
      .def_static("inherit",
                  [](ipc::NativeHandle native, std::size_t size) {
                    return ipc::Segment(ipc::Handle::inherit(native), size);
                  })
      .def_property_readonly("native",
                             [](const ipc::Segment& segment) { return segment.handle().native(); })
      .def_property_readonly("size", &ipc::Segment::size)
      .def(
          "map",
          [](const ipc::Segment& segment, bool writable) {
            const auto access = writable ? ipc::Access::kReadWrite : ipc::Access::kReadOnly;
            return Memory{ipc::Mapping(segment, access), writable};
          },
          py::arg("writable"));
}

}  // namespace ringloader::python
