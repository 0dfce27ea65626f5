// Clocks that the standard library lacks.
#pragma once

#include <chrono>

namespace ringloader::ipc {

/// The processor time that all the threads of this process have used.
std::chrono::nanoseconds cpu_time();
/// That of this thread alone.
std::chrono::nanoseconds thread_cpu_time();
/// How long this thread has been ready to run and had no core. Zero where the OS does not tell.
/// A call takes some microseconds.
std::chrono::nanoseconds run_queue_time();
/// A steady clock that costs next to nothing to read, and moves in steps of 1 to 16 ms.
std::chrono::nanoseconds coarse_time();

}  // namespace ringloader::ipc
