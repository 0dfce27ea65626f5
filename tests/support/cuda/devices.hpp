// A stand-in for two CUDA devices, behind the calls of driver.cpp and runtime.cpp. It proves
// nothing about a GPU: it only holds its caller to CUDA's documented rules, and reads the source of
// each copy as late as those rules allow, which is when somebody waits for it. It runs no kernels.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

namespace stand_in {

/// The codes that the driver and the runtime have in common.
enum Error : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
};

using Clock = std::chrono::steady_clock;

struct Stream;

/// The moment at which a stream has finished its first `count` operations.
struct Point {
  Stream* stream;
  std::uint64_t count;
  Clock::time_point time;  ///< No query finds it passed before then.

  bool passed() const;
  /// Runs those operations, and all that they wait for.
  void reach() const;
};

/// Waits for the points, and then copies.
struct Operation {
  std::byte* target = nullptr;
  const std::byte* source = nullptr;
  std::size_t size = 0;
  std::vector<std::byte> staging;  ///< The source, if that was pageable.
  std::vector<Point> after;
};

struct Stream {
  std::uint64_t finished = 0;
  std::deque<Operation> queue;
  bool destroyed = false;
  bool capturing = false;
  Clock::time_point busy_until;

  Point end() { return {this, finished + queue.size(), std::max(Clock::now(), busy_until)}; }
};

struct Device {
  bool active = false;                                 ///< Whether its primary context exists.
  std::deque<Stream> streams = std::deque<Stream>(1);  ///< The first is the default stream.

  std::vector<Point> ends();
};

struct Event {
  Device* device;
  std::vector<Point> points;
  bool after_long_kernel = false;
};

enum class Memory { kPageable, kAllocated, kRegistered, kOnDevice };

struct Range {
  std::size_t size;
  Memory kind;
};

/// All the state. Hold `mutex` to use it.
struct Machine {
  std::mutex mutex;
  std::array<Device, 2> devices;
  std::map<const std::byte*, Range> ranges;

  bool refuses = false;      ///< Registration is not supported.
  bool blind = false;        ///< The driver's events complete at once, as if there were no guard.
  bool capturing = false;    ///< Some thread is capturing a graph.
  bool busy = false;         ///< A query finds no work finished that was not finished before.
  bool long_kernel = false;  ///< One is running, on a stream of its own.
  std::condition_variable long_kernel_ended;

  int waiting_threads = 0;  ///< Those that wait for the long kernel.
  int violations = 0;
  int registrations = 0;
  int pageable_copies = 0;

  /// kPageable unless all of it lies in one range.
  Memory kind_of(const std::byte* start, std::size_t size) const;
  void synchronize();
  int violate(Error error);
};

Machine& machine();

/// The calling thread's mode of stream capture.
int& capture_mode();

}  // namespace stand_in
