#include "ringloader/ipc/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "posix.hpp"

namespace ringloader::ipc {
namespace {

constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which old C libraries do not name.

std::string getting(std::size_t size) {
  return "get " + std::to_string(size) + " bytes of shared memory";
}

// A memfd has no quota: asked for more than exists, the kernel starts killing processes.
bool exceeds_machine(std::size_t size) {
  struct sysinfo machine{};
  return ::sysinfo(&machine) == 0 && size / machine.mem_unit > machine.totalram + machine.totalswap;
}

int change_backing(const Handle& file, int mode, std::size_t offset, std::size_t size) {
  return uninterrupted([&] {
    return ::fallocate(fd_of(file), mode, static_cast<off_t>(offset), static_cast<off_t>(size));
  });
}

void allocate(const Handle& file, std::size_t offset, std::size_t size) {
  if (exceeds_machine(size)) {
    errno = ENOMEM;
    throw_os_error(getting(size));
  }
  // In steps, because a signal undoes the call under way, and a profiler's timer never stops.
  constexpr std::size_t kStep = std::size_t{2} << 20;
  for (std::size_t done = 0; done < size; done += kStep) {
    if (change_backing(file, 0, offset + done, std::min(kStep, size - done)) != 0) {
      throw_os_error(getting(size));
    }
  }
}

}  // namespace

Segment Segment::create(std::size_t size) {
  Segment segment = reserve(size);
  allocate(segment.handle_, 0, size);
  return segment;
}

Segment Segment::reserve(std::size_t size) {
  Handle file = own_or_throw(::memfd_create("ringloader", MFD_CLOEXEC),
                             "open a descriptor for shared memory");
  if (::ftruncate(fd_of(file), static_cast<off_t>(size)) != 0) throw_os_error(getting(size));
  return {std::move(file), size};
}

Segment Segment::open(ProcessId owner, NativeHandle native, std::size_t size) {
  const std::string path = "/proc/" + std::to_string(owner) + "/fd/" + std::to_string(native);
  return {own_or_throw(::open(path.c_str(), O_RDWR | O_CLOEXEC),
                       "open the shared memory of process " + std::to_string(owner)),
          size};
}

void Segment::back(const Mapping& /*view*/, std::size_t offset, std::size_t size) const {
  allocate(handle_, offset, size);
}

bool Segment::give_back(std::size_t offset, std::size_t size) const {
  return change_backing(handle_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size) == 0;
}

std::size_t Segment::backed_size(const Mapping& /*view*/) const {
  struct stat status{};
  if (::fstat(fd_of(handle_), &status) != 0) throw_os_error("inspect shared memory");
  return static_cast<std::size_t>(status.st_blocks) * S_BLKSIZE;
}

void Mapping::populate(std::size_t offset, std::size_t size) const {
  // Kernels before 5.14 refuse, and the pages then come by faults.
  ::madvise(data() + offset, size, kPopulateRead);
}

SegmentCopier::SegmentCopier(const Segment& segment) : segment_(segment) {}

void SegmentCopier::write(std::size_t offset, std::span<const std::byte> bytes) const {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = uninterrupted([&] {
      return ::pwrite(fd_of(segment_.handle()), bytes.data() + done, bytes.size() - done,
                      static_cast<off_t>(offset + done));
    });
    if (count <= 0) throw_os_error(getting(bytes.size()));
    done += static_cast<std::size_t>(count);
  }
}

void SegmentCopier::read(std::size_t offset, std::span<std::byte> target) const {
  for (std::size_t done = 0; done < target.size();) {
    const ssize_t count = uninterrupted([&] {
      return ::pread(fd_of(segment_.handle()), target.data() + done, target.size() - done,
                     static_cast<off_t>(offset + done));
    });
    if (count <= 0) throw_os_error("read shared memory");
    done += static_cast<std::size_t>(count);
  }
}

}  // namespace ringloader::ipc
