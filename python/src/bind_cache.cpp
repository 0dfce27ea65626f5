#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <deque>

#include "python.hpp"
#include "ringloader/cache/record.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

using engine::Record;
using engine::Store;

// The bytes of an object that has them in one piece.
class BorrowedBytes {
 public:
  BorrowedBytes(py::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, flags) != 0) throw py::error_already_set();
  }
  BorrowedBytes(const BorrowedBytes&) = delete;
  ~BorrowedBytes() { PyBuffer_Release(&buffer_); }

  std::span<std::byte> span() const {
    return {static_cast<std::byte*>(buffer_.buf), static_cast<std::size_t>(buffer_.len)};
  }

 private:
  Py_buffer buffer_{};
};

std::shared_ptr<Record> write_record(Store& store, std::uint64_t index,
                                     engine::Generation generation, const py::list& objects) {
  std::deque<BorrowedBytes> borrowed;
  std::vector<engine::ByteSpan> parts;
  std::vector<std::uint64_t> sizes;
  for (const py::handle object : objects) {
    parts.emplace_back(borrowed.emplace_back(object, PyBUF_SIMPLE).span());
    sizes.push_back(parts.back().size());
  }
  auto record = store.reserve(index, generation, std::move(sizes));
  if (record) record->write(parts);
  return record;
}

py::object part_as_bytes(const Record& record, std::size_t part) {
  const std::size_t size = record.size(part);
  py::object bytes = checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  record.read(part, {reinterpret_cast<std::byte*>(PyBytes_AS_STRING(bytes.ptr())), size});
  return bytes;
}

void bind_record(py::module_& module) {
  module.attr("LEAST_MAPPED") = Record::kLeastMapped;
  module.def("memory_at", [](std::uintptr_t address, py::ssize_t size) {
    return py::memoryview::from_memory(reinterpret_cast<void*>(address), size);
  });

  py::class_<Record, std::shared_ptr<Record>>(module, "Record")
      .def("publish", &Record::publish)
      .def("copy", &part_as_bytes)
      .def("read",
           [](const Record& record, std::size_t part, std::uintptr_t address) {
             record.read(part, {reinterpret_cast<std::byte*>(address), record.size(part)});
           })
      .def("take", [](Record& record, std::size_t part) {
        const engine::Storage memory = record.take(part);
        return py::array_t<std::uint8_t>(static_cast<py::ssize_t>(memory.size),
                                         reinterpret_cast<std::uint8_t*>(memory.data),
                                         keeper_of(memory));
      });
  module.def("address_of",
             [](const py::array& array) { return reinterpret_cast<std::uintptr_t>(array.data()); });
}

}  // namespace

void bind_cache(py::module_& module) {
  bind_record(module);
  py::class_<Store, std::shared_ptr<Store>>(module, "Store")
      .def(
          py::init([](std::uint64_t length, std::optional<std::uint64_t> max_bytes,
                      std::uint64_t copies) { return Store::create({length, max_bytes, copies}); }))
      .def_static("attach",
                  [](const py::list& segments) {
                    std::vector<ipc::Segment> taken;
                    for (const py::handle segment : segments) {
                      taken.push_back(std::move(segment.cast<ipc::Segment&>()));
                    }
                    return Store::attach(std::move(taken));
                  })
      .def_property_readonly("segments", &Store::segments)
      .def_property_readonly("generation", &Store::generation)
      .def("find", &Store::find)
      .def("count_miss", &Store::count_miss)
      .def("write", &write_record)
      .def("clear", &Store::clear)
      .def("claim_warning", &Store::claim_warning)
      .def("info", [](const Store& store) {
        const CacheInfo info = store.info();
        return py::make_tuple(info.hits, info.misses, info.samples, info.bytes, info.max_bytes);
      });
}

}  // namespace ringloader::python
