#include "ringloader/ipc/segment.hpp"

#include <algorithm>

#include "win32.hpp"

namespace ringloader::ipc {
namespace {

std::string getting(std::size_t size) {
  return "get " + std::to_string(size) + " bytes of shared memory";
}

Segment make_section(std::size_t size, DWORD backing) {
  const std::string need = getting(size);
  const std::uint64_t wide = size;
  HANDLE section =
      ::CreateFileMappingW(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE | backing,
                           static_cast<DWORD>(wide >> 32), static_cast<DWORD>(wide), nullptr);
  return {own_or_throw(section, need), size};
}

}  // namespace

Segment Segment::create(std::size_t size) {
  return make_section(size, SEC_COMMIT);
}

Segment Segment::reserve(std::size_t size) {
  return make_section(size, SEC_RESERVE);
}

Segment Segment::open(ProcessId owner, NativeHandle native, std::size_t size) {
  const std::string need = "open the shared memory of process " + std::to_string(owner);
  const Handle process =
      own_or_throw(::OpenProcess(PROCESS_DUP_HANDLE, FALSE, static_cast<DWORD>(owner)), need);
  return {own_or_throw(duplicate(raw(process), raw(native), ::GetCurrentProcess()), need), size};
}

// Pages committed through one view are committed in the section, and so in every view.
void Segment::back(const Mapping& view, std::size_t offset, std::size_t size) const {
  if (::VirtualAlloc(view.data() + offset, size, MEM_COMMIT, PAGE_READWRITE) == nullptr) {
    throw_os_error(getting(size));
  }
}

// A section's committed pages cannot be decommitted.
bool Segment::give_back(std::size_t /*offset*/, std::size_t /*size*/) const {
  return false;
}

std::size_t Segment::backed_size(const Mapping& view) const {
  std::size_t backed = 0;
  MEMORY_BASIC_INFORMATION run{};
  for (std::size_t offset = 0; offset < size_; offset += run.RegionSize) {
    if (::VirtualQuery(view.data() + offset, &run, sizeof run) == 0) {
      throw_os_error("inspect shared memory");
    }
    if (run.State == MEM_COMMIT) backed += run.RegionSize;
  }
  return backed;
}

// PrefetchVirtualMemory reads pages in, but adds none to the working set, so it saves no fault.
void Mapping::populate(std::size_t /*offset*/, std::size_t /*size*/) const {}

SegmentCopier::SegmentCopier(const Segment& segment)
    : segment_(segment), view_(std::in_place, segment) {}

void SegmentCopier::write(std::size_t offset, std::span<const std::byte> bytes) const {
  if (bytes.empty()) return;
  segment_.back(*view_, offset, bytes.size());
  std::ranges::copy(bytes, view_->data() + offset);
}

void SegmentCopier::read(std::size_t offset, std::span<std::byte> target) const {
  std::copy_n(view_->data() + offset, target.size(), target.data());
}

}  // namespace ringloader::ipc
