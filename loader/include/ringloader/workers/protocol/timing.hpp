// What a worker measures of each task. Times are in nanoseconds.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>

namespace ringloader::engine {

struct Timing {
  std::uint64_t idle = 0;
  std::uint64_t fetch = 0;
  std::uint64_t collate = 0;
  std::uint64_t send = 0;
  std::uint64_t cpu = 0;      ///< The processor time of all that, on every thread.
  std::uint64_t starved = 0;  ///< The part of the work in which the worker waited for a core.

  std::uint64_t slowest_sample = 0;  ///< Zero where the front end does not time samples.
  std::uint32_t slowest_place = 0;   ///< That sample's place in the request.
  std::uint32_t is_first = 0;        ///< This is the worker's first batch of an epoch.

  std::uint64_t work() const { return fetch + collate + send; }
};

inline constexpr std::array kSummedTimes{&Timing::idle, &Timing::fetch, &Timing::collate,
                                         &Timing::send, &Timing::cpu,   &Timing::starved};

inline std::uint64_t nanoseconds_in(std::chrono::nanoseconds time) {
  return time.count() > 0 ? static_cast<std::uint64_t>(time.count()) : 0;
}

}  // namespace ringloader::engine
