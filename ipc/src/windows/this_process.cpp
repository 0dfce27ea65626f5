#include "ringloader/ipc/this_process.hpp"

#include <cstdlib>

#include "win32.hpp"

namespace ringloader::ipc {

// The Windows heap has no such setting, and torch allocates from mimalloc there.
void reuse_heap() {}

void trim_heap() {}

std::uint64_t rand_position() {
  return 0;
}

// A draw has only 15 bits, so seeds that came from draws alone would soon repeat.
RandScope::RandScope(unsigned seed) : saved_(static_cast<unsigned>(std::rand()) + ~seed) {
  std::srand(seed);
}

RandScope::~RandScope() {
  std::srand(static_cast<unsigned>(saved_));
}

std::size_t usable_cores() {
  return std::thread::hardware_concurrency();
}

void prefault(std::span<std::byte> /*memory*/) {}

std::thread start_thread(const char* /*name*/, std::function<void()> body) {
  return std::thread(std::move(body));
}

}  // namespace ringloader::ipc
