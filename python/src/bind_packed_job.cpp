// A packed job is a pickled job in one segment: a table of its arrays' storages, the body, and then
// the storages themselves. The parent writes it, and each worker maps it copy-on-write.
#include <pybind11/stl.h>

#include "decode.hpp"
#include "encode.hpp"
#include "python.hpp"
#include "ringloader/ipc/segment.hpp"
#include "ringloader/memory/range_set.hpp"

namespace ringloader::python {
namespace {

struct Place {
  std::uint64_t offset;
  std::uint64_t size;
};

// What is to be written. It points into the dataset's memory, so it is for use at once.
class JobPacker {
 public:
  JobPacker(const py::bytes& pickle, const py::list& leaves)
      : encoded_(encode_pickled(pickle, leaves)) {
    const engine::Draft& draft = encoded_.draft;
    size_ =
        (2 * sizeof(std::uint64_t)) + (draft.storages.size() * sizeof(Place)) + draft.body.size();
    for (const engine::Draft::Source& source : draft.storages) {
      places_.push_back({engine::round_up(size_, engine::kAlignment), source.view.dense_size()});
      size_ = places_.back().offset + places_.back().size;
    }
  }

  std::uint64_t size() const { return size_; }

  void write(const py::buffer& memory) const {
    const py::buffer_info buffer = memory.request(/*writable=*/true);
    if (size_ > static_cast<std::uint64_t>(buffer.size)) throw py::value_error("no room for a job");
    auto* start = static_cast<std::byte*>(buffer.ptr);
    engine::ByteWriter head;
    head.put_counted<Place>(places_);
    head.put_counted<std::byte>(encoded_.draft.body);
    std::memcpy(start, head.bytes().data(), head.bytes().size());
    for (std::size_t index = 0; index < places_.size(); ++index) {
      engine::copy_dense(start + places_[index].offset, encoded_.draft.storages[index].view);
    }
  }

 private:
  Encoded encoded_;
  std::vector<Place> places_;
  std::uint64_t size_ = 0;
};

// A worker's view. Only the tensors and arrays that load() makes keep it mapped.
class MappedJob {
 public:
  explicit MappedJob(ipc::Segment& segment) : segment_(std::move(segment)) {}

  py::tuple load() {
    const auto mapping = std::make_shared<ipc::Mapping>(segment_, ipc::Access::kCopyOnWrite);
    mapping_ = mapping;
    engine::ByteReader reader({mapping->data(), mapping->size()});
    const std::vector<Place> places = reader.get_counted<Place>();
    engine::Payload payload{reader.get_counted<std::byte>(), {}};
    for (const auto [offset, size] : places) {
      payload.storages.push_back({mapping->data() + offset, size, mapping});
    }
    return decode_pickled(payload);
  }

  bool mapped() const { return !mapping_.expired(); }

 private:
  ipc::Segment segment_;
  std::weak_ptr<ipc::Mapping> mapping_;
};

}  // namespace

void bind_packed_job(py::module_& module) {
  py::class_<JobPacker>(module, "JobPacker")
      .def(py::init<const py::bytes&, const py::list&>())
      .def_property_readonly("size", &JobPacker::size)
      .def("write", &JobPacker::write);

  py::class_<MappedJob>(module, "MappedJob")
      .def(py::init<ipc::Segment&>())
      .def("load", &MappedJob::load)
      .def_property_readonly("mapped", &MappedJob::mapped);
}

}  // namespace ringloader::python
