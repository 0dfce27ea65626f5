// A stand-in for the calls of the CUDA driver that ringloader makes. It needs no CUDA header.
#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "devices.hpp"

namespace stand_in {
namespace {

constexpr int kRelaxed = 2;

thread_local Device* current_context = nullptr;

// What every call that can synchronise has to pass.
int check_caller() {
  if (current_context == nullptr) return machine().violate(kInvalidContext);
  if (machine().capturing && capture_mode() != kRelaxed) {
    return machine().violate(kCaptureUnsupported);
  }
  return kSuccess;
}

bool is_read_by_a_copy(const std::byte* start, std::size_t size) {
  const auto reads = [&](const Operation& copy) {
    return copy.source >= start && copy.source < start + size;
  };
  return std::ranges::any_of(machine().devices, [&](const Device& device) {
    return std::ranges::any_of(device.streams, [&](const Stream& stream) {
      return std::ranges::any_of(stream.queue, reads);
    });
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are the driver's names.
extern "C" {

int cuInit(unsigned /*flags*/) {
  return kSuccess;
}

int cuGetErrorName(int error, const char** name) {
  *name = error == kNotSupported ? "CUDA_ERROR_NOT_SUPPORTED" : "CUDA_ERROR_UNKNOWN";
  return kSuccess;
}

int cuDeviceGetCount(int* count) {
  *count = static_cast<int>(machine().devices.size());
  return kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  const std::scoped_lock lock(machine().mutex);
  *flags = 0;
  *active = machine().devices.at(device).active ? 1 : 0;
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  const std::scoped_lock lock(machine().mutex);
  machine().devices.at(device).active = true;
  *context = &machine().devices.at(device);
  return kSuccess;
}

int cuCtxPushCurrent_v2(void* context) {
  current_context = static_cast<Device*>(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = std::exchange(current_context, nullptr);
  return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode());
  return kSuccess;
}

int cuMemHostRegister_v2(void* pointer, std::size_t size, unsigned flags) {
  const std::scoped_lock lock(machine().mutex);
  if (const int error = check_caller()) return error;
  if (machine().refuses) return kNotSupported;
  if (size == 0 || flags != 1) return machine().violate(kInvalidValue);
  const auto* start = static_cast<const std::byte*>(pointer);
  for (const auto& [other, range] : machine().ranges) {
    if (start < other + range.size && other < start + size) {
      return machine().violate(kAlreadyRegistered);
    }
  }
  machine().ranges.emplace(start, Range{size, Memory::kRegistered});
  ++machine().registrations;
#ifdef __linux__
  ::madvise(pointer, size, MADV_DONTFORK);
#endif
  return kSuccess;
}

int cuMemHostUnregister(void* pointer) {
  const std::scoped_lock lock(machine().mutex);
  if (const int error = check_caller()) return error;
  const auto range = machine().ranges.find(static_cast<const std::byte*>(pointer));
  if (range == machine().ranges.end()) return machine().violate(kNotRegistered);
  // It would wait for the kernel, and every launch would wait for it.
  if (machine().long_kernel) machine().violate(kInvalidValue);
  // This faults if the range has been unmapped first.
  [[maybe_unused]] const volatile std::byte first = *range->first;
  if (is_read_by_a_copy(range->first, range->second.size)) {
    if (!machine().blind) machine().violate(kInvalidValue);
    machine().synchronize();
  }
  machine().ranges.erase(range);
  return kSuccess;
}

int cuEventCreate(void** event, unsigned /*flags*/) {
  const std::scoped_lock lock(machine().mutex);
  if (current_context == nullptr) return machine().violate(kInvalidContext);
  *event = new Event{current_context, {}};
  return kSuccess;
}

int cuCtxRecordEvent(void* context, void* handle) {
  const std::scoped_lock lock(machine().mutex);
  auto& event = *static_cast<Event*>(handle);
  if (event.device != context) return machine().violate(kInvalidHandle);
  if (machine().capturing) return machine().violate(kCaptureUnsupported);
  event.points = event.device->ends();
  event.after_long_kernel = machine().long_kernel;
  return kSuccess;
}

int cuEventSynchronize(void* event) {
  std::unique_lock lock(machine().mutex);
  if (const int error = check_caller()) return error;
  if (machine().blind) return kSuccess;
  const auto& [device, points, after_long_kernel] = *static_cast<const Event*>(event);
  if (after_long_kernel) {
    ++machine().waiting_threads;
    machine().long_kernel_ended.wait(lock, [] { return !machine().long_kernel; });
    --machine().waiting_threads;
  }
  if (points.empty()) return kSuccess;
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::milliseconds(1));  // Time to reuse a slot too soon.
  lock.lock();
  for (const Point& point : points) point.reach();
  return kSuccess;
}

int cuEventDestroy_v2(void* event) {
  delete static_cast<Event*>(event);
  return kSuccess;
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace stand_in
