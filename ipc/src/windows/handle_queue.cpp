#include "ringloader/ipc/handle_queue.hpp"

namespace ringloader::ipc {

std::pair<HandleQueue, HandleQueue> HandleQueue::open() {
  return {};
}

bool HandleQueue::push(std::uint64_t /*label*/, NativeHandle /*handle*/) const {
  return false;
}

std::optional<HandleQueue::Entry> HandleQueue::pop() const {
  return std::nullopt;
}

}  // namespace ringloader::ipc
