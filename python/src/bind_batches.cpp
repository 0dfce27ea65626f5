#include "collate.hpp"
#include "decode.hpp"
#include "encode.hpp"
#include "fetch.hpp"
#include "python.hpp"
#include "torch_api.hpp"

namespace ringloader::python {

void bind_batches(py::module_& module) {
  py::class_<Attachment>(module, "Attachment").def("detach", [](Attachment& self) {
    return self.handle.release();
  });

  py::class_<BatchMemory>(module, "Collator")
      .def(py::init<engine::WorkerLoop*>())
      .def("fetch", &fetch)
      .def("reserve_rows", &reserve_rows)
      .def("collate", &collate)
      .def("gather", &gather);

  module.def("set_callbacks",
             [](py::function dumps, py::function loads, py::function import_torch) {
               callbacks = {dumps.release(), loads.release(), import_torch.release()};
             });
  module.def("is_leaf", [](py::handle value, bool keep_shared) {
    return is_leaf(value, Sharing{keep_shared});
  });
  module.def("flatten", [](py::handle value) {
    return to_bytes(engine::flatten(encode(value, Sharing::kCopy).draft));
  });
  module.def("unflatten", [](const py::buffer& record) {
    const py::buffer_info bytes = record.request();
    return decode(engine::unflatten({static_cast<const std::byte*>(bytes.ptr),
                                     static_cast<std::size_t>(bytes.size * bytes.itemsize)}));
  });
  module.def("load_torch", [] { TorchApi::get(); });
}

}  // namespace ringloader::python
