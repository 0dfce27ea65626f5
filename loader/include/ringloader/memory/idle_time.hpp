#pragma once

#include <chrono>

namespace ringloader::engine {

/// A loader or a worker that has been between epochs for this long gives its memory back, so that
/// it is gone within two seconds.
inline constexpr std::chrono::milliseconds kIdleTime{1700};

}  // namespace ringloader::engine
