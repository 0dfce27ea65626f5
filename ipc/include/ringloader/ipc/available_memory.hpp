#pragma once

#include <cstddef>

namespace ringloader::ipc {

/// How many more bytes this process could take without swapping, within its container's limit. On
/// Windows, also within what can still be committed. File caches count as available.
std::size_t available_memory();

}  // namespace ringloader::ipc
