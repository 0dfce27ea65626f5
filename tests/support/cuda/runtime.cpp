// A stand-in for the calls of the CUDA runtime by which torch allocates and copies. Preloaded, it
// hides those of libcudart. The header comes with PyPI's torch.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "devices.hpp"

namespace stand_in {
namespace {

thread_local int current_index = 0;
thread_local int waits = 0;

// Runs a call that needs a context, which it creates. A forked child cannot use its parent's.
template <typename Call>
cudaError_t on_device(Call call) {
  static std::atomic<pid_t> owner = 0;
  if (pid_t first = 0; !owner.compare_exchange_strong(first, ::getpid()) && first != ::getpid()) {
    return cudaErrorInitializationError;
  }
  const std::scoped_lock lock(machine().mutex);
  Device& device = machine().devices.at(current_index);
  device.active = true;
  call(device);
  return cudaSuccess;
}

template <typename Value>
cudaError_t answer(Value* place, std::type_identity_t<Value> value) {
  *place = value;
  return cudaSuccess;
}

Stream& stream_of(Device& device, cudaStream_t handle) {
  const bool is_default =
      handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  Stream& stream = is_default ? device.streams.front() : *reinterpret_cast<Stream*>(handle);
  if (stream.destroyed) machine().violate(kInvalidHandle);
  return stream;
}

std::vector<Point>& points_of(cudaEvent_t handle) {
  return reinterpret_cast<Event*>(handle)->points;
}

void wait_for(const std::vector<Point>& points) {
  ++waits;
  for (const Point& point : points) point.reach();
}

// An idle device finishes its work just as it is asked.
template <typename Points>
cudaError_t query(Points points) {
  bool passed = true;
  const cudaError_t error = on_device([&](Device& device) {
    for (const Point& point : points(device)) {
      if (!machine().busy) point.reach();
      passed = passed && point.passed() && Clock::now() >= point.time;
    }
  });
  return passed ? error : cudaErrorNotReady;
}

cudaError_t allocate(void** pointer, std::size_t size, Memory kind) {
  constexpr std::size_t kAlignment = 512;
  return on_device([&](Device&) {
    *pointer = std::aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
    machine().ranges.emplace(static_cast<std::byte*>(*pointer), Range{size, kind});
  });
}

cudaError_t release(void* pointer) {
  return on_device([&](Device&) {
    machine().synchronize();
    machine().ranges.erase(static_cast<std::byte*>(pointer));
    std::free(pointer);
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are the runtime's names.
extern "C" {

/// How often the calling thread has waited for a device.
int stand_in_waits() {
  return waits;
}

/// Begins or ends a graph capture on the stream.
void stand_in_capture(cudaStream_t handle, int capturing) {
  on_device([&](Device& device) {
    stream_of(device, handle).capturing = machine().capturing = capturing != 0;
  });
}

/// Keeps the stream busy for that much longer, as a training step's kernels would.
void stand_in_compute(cudaStream_t handle, int milliseconds) {
  on_device([&](Device& device) {
    Stream& stream = stream_of(device, handle);
    stream.busy_until = stream.end().time + std::chrono::milliseconds(milliseconds);
  });
}

cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = ::dlsym(RTLD_DEFAULT, symbol);
  return answer(result, *function != nullptr ? cudaDriverEntryPointSuccess
                                             : cudaDriverEntryPointSymbolNotFound);
}

// Torch creates a context where this finds none.
int cuCtxGetCurrent(void** context) {
  return on_device([&](Device& device) { *context = &device; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return answer(count, static_cast<int>(machine().devices.size()));
}

cudaError_t cudaGetDevice(int* index) {
  return answer(index, current_index);
}

cudaError_t cudaSetDevice(int index) {
  current_index = index;
  return on_device([](Device&) {});
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*index*/) {
  *properties = {
      .name = "The stand-in for CUDA", .totalGlobalMem = std::size_t{16} << 30, .major = 9};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*index*/) {
  return answer(value, 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

cudaError_t cudaDeviceSynchronize() {
  return on_device([](Device& device) { wait_for(device.ends()); });
}

cudaError_t cudaMalloc(void** pointer, std::size_t size) {
  return allocate(pointer, size, Memory::kOnDevice);
}

cudaError_t cudaHostAlloc(void** pointer, std::size_t size, unsigned /*flags*/) {
  return allocate(pointer, size, Memory::kAllocated);
}

cudaError_t cudaFree(void* pointer) {
  return release(pointer);
}

cudaError_t cudaFreeHost(void* pointer) {
  return release(pointer);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::scoped_lock lock(machine().mutex);
  const Memory kind = machine().kind_of(static_cast<const std::byte*>(pointer), 1);
  *attributes = {};
  if (kind != Memory::kPageable) {
    attributes->type = kind == Memory::kOnDevice ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

// CUDA reads a pageable source, and writes a pageable target, before the call returns.
cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t size,
                            cudaMemcpyKind /*direction*/, cudaStream_t handle) {
  return on_device([&](Device& device) {
    Stream& stream = stream_of(device, handle);
    Operation copy{
        static_cast<std::byte*>(target), static_cast<const std::byte*>(source), size, {}, {}};
    if (machine().kind_of(copy.source, size) == Memory::kPageable) {
      copy.staging.assign(copy.source, copy.source + size);
      ++machine().pageable_copies;
    }
    const bool waits_for_it = machine().kind_of(copy.target, size) == Memory::kPageable;
    stream.queue.push_back(std::move(copy));
    if (waits_for_it) wait_for({stream.end()});
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned /*flags*/,
                                         int /*priority*/) {
  return on_device([&](Device& device) {
    *handle = reinterpret_cast<cudaStream_t>(&device.streams.emplace_back());
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return on_device([&](Device& device) { stream_of(device, handle).destroyed = true; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return on_device([&](Device& device) { wait_for({stream_of(device, handle).end()}); });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return query([&](Device& device) { return std::vector{stream_of(device, handle).end()}; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  return on_device([&](Device& device) {
    stream_of(device, handle).queue.emplace_back().after = points_of(event);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return on_device([&](Device& device) {
    const bool capturing = stream_of(device, handle).capturing;
    *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/,
                                     const cudaGraphEdgeData** /*edges*/, std::size_t* /*count*/) {
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return answer(mode, static_cast<cudaStreamCaptureMode>(std::exchange(capture_mode(), *mode)));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return on_device(
      [&](Device& device) { *event = reinterpret_cast<cudaEvent_t>(new Event{&device, {}}); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return on_device([&](Device&) { delete reinterpret_cast<Event*>(event); });
}

// Whoever waited for an event of a capturing stream would join the capture.
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return on_device([&](Device& device) {
    Stream& stream = stream_of(device, handle);
    if (stream.capturing) machine().violate(kCaptureUnsupported);
    points_of(event) = {stream.end()};
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned /*flags*/) {
  return cudaEventRecord(event, handle);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return query([&](Device&) { return points_of(event); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return on_device([&](Device&) {
    const auto time = points_of(end).at(0).time - points_of(start).at(0).time;
    *milliseconds = std::chrono::duration<float, std::milli>(time).count();
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return on_device([&](Device&) { wait_for(points_of(event)); });
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace stand_in
