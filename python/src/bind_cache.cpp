#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "decode.hpp"
#include "encode.hpp"
#include "python.hpp"
#include "ringloader/cache/values.hpp"

namespace ringloader::python {
namespace {

using engine::Record;
using engine::Store;

void bind_samples(py::module_& module) {
  module.def("set_sample_callbacks",
             [](py::function dumps, py::function loads, py::function pack_image) {
               sample_callbacks = {dumps.release(), loads.release(), pack_image.release()};
             });
  module.def("is_sample_leaf", &is_sample_leaf);
  py::class_<Encoded>(module, "EncodedSample")
      .def(py::init(&encode_sample))
      .def("decode", [](const Encoded& sample, py::handle make_image, bool /*pixels_in_place*/) {
        return decode_sample(engine::SampleReader(engine::copy_of_sample(sample.draft)),
                             make_image);
      });
  py::class_<Record, std::shared_ptr<Record>>(module, "Record")
      .def("publish", &Record::publish)
      .def("decode", [](Record& record, py::handle make_image, bool pixels_in_place) {
        return decode_sample({record, pixels_in_place}, make_image);
      });
}

}  // namespace

void bind_cache(py::module_& module) {
  bind_samples(module);
  bind_disk(module);
  bind_edits(module);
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
      .def("claim", &Store::claim)
      .def("find", &engine::find_current)
      .def("count_hit", &Store::count_hit)
      .def("count_miss", &Store::count_miss)
      .def("counts", &Store::counts)
      .def("write",
           [](Store& store, std::uint64_t index, engine::Generation generation,
              const Encoded& sample, const py::bytes& sources) {
             return engine::store_draft(store, index, generation, sample.draft, bytes_in(sources));
           })
      .def("notes",
           [](const py::object& self) {
             const std::span<engine::Word> notes = self.cast<const Store&>().notes();
             return py::array_t<std::uint64_t>(static_cast<py::ssize_t>(notes.size()),
                                               reinterpret_cast<std::uint64_t*>(notes.data()),
                                               self);
           })
      .def("drop_records", &Store::drop_records)
      .def("release", &Store::release)
      .def("clear", &Store::clear)
      .def("claim_warning", &Store::claim_warning)
      .def("info", [](const Store& store) {
        const CacheInfo info = store.info();
        return py::make_tuple(info.hits, info.misses, info.samples, info.bytes, info.max_bytes);
      });
}

}  // namespace ringloader::python
