// An image is a pickled dataset in one segment: a table of its storages, the body, and then the
// storages themselves. The parent writes it, and each worker maps it copy-on-write.
#include <pybind11/stl.h>

#include <algorithm>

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

using Ranges = std::vector<std::pair<std::uint64_t, std::uint64_t>>;

// `places` is sorted, and its ranges do not overlap.
bool lies_in(const Ranges& places, const std::byte* data) {
  const std::uint64_t address = reinterpret_cast<std::uintptr_t>(data);
  const auto after = std::ranges::upper_bound(places, address, {}, &Ranges::value_type::first);
  return after != places.begin() && address - std::prev(after)->first < std::prev(after)->second;
}

bool holds_same(const std::byte* stored, const engine::View& view) {
  const std::size_t size = view.dense_size();
  if (size == 0) return true;
  if (view.is_row_major()) return std::memcmp(stored, view.data, size) == 0;
  engine::Bytes dense(size);
  engine::copy_dense(dense.data(), view);
  return std::memcmp(stored, dense.data(), size) == 0;
}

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
    std::byte* start = room_in(memory);
    const engine::Bytes table = head();
    std::memcpy(start, table.data(), table.size());
    for (std::size_t index = 0; index < places_.size(); ++index) {
      engine::copy_dense(start + places_[index].offset, encoded_.draft.storages[index].view);
    }
  }

  // Rewrites the tensors whose values have changed, and those in the `edited` memory, since an edit
  // may restore values that a worker has changed in its copy. Says where; empty if more has
  // changed.
  std::optional<Ranges> update(const py::buffer& memory, const Ranges& edited) const {
    if (size_ > static_cast<std::uint64_t>(memory.request().size)) return std::nullopt;
    std::byte* start = room_in(memory);
    if (!holds_same(start, engine::View::of(head()))) return std::nullopt;
    Ranges changed;
    for (std::size_t index = 0; index < places_.size(); ++index) {
      const auto& [view, is_tensor] = encoded_.draft.storages[index];
      const auto [offset, size] = places_[index];
      if (!is_tensor || (!lies_in(edited, view.data) && holds_same(start + offset, view))) continue;
      engine::copy_dense(start + offset, view);
      changed.emplace_back(offset, size);
    }
    return changed;
  }

 private:
  engine::Bytes head() const {
    engine::ByteWriter writer;
    writer.put_counted<Place>(places_);
    writer.put_counted<std::byte>(encoded_.draft.body);
    return std::move(writer.bytes());
  }

  std::byte* room_in(const py::buffer& memory) const {
    const py::buffer_info buffer = memory.request(/*writable=*/true);
    if (size_ > static_cast<std::uint64_t>(buffer.size))
      throw py::value_error("no room for an image");
    return static_cast<std::byte*>(buffer.ptr);
  }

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

  // A page that this worker has written no longer follows the segment, and has to be copied.
  void catch_up(const Ranges& changed) const {
    const auto own = mapping_.lock();
    if (!own) return;
    constexpr std::uint64_t kPage = 4096;
    const ipc::Mapping shared(segment_, ipc::Access::kReadOnly);
    for (const auto& [offset, size] : changed) {
      for (std::uint64_t at = offset, next = 0; at < offset + size; at = next) {
        next = std::min(offset + size, engine::round_up(at + 1, kPage));
        if (std::memcmp(own->data() + at, shared.data() + at, next - at) != 0) {
          std::memcpy(own->data() + at, shared.data() + at, next - at);
        }
      }
    }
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
      .def("write", &JobPacker::write)
      .def("update", &JobPacker::update);

  py::class_<MappedJob>(module, "MappedJob")
      .def(py::init<ipc::Segment&>())
      .def("load", &MappedJob::load)
      .def("catch_up", &MappedJob::catch_up)
      .def_property_readonly("mapped", &MappedJob::mapped);
}

}  // namespace ringloader::python
