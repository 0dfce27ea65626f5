#include "ringloader/ipc/fork.hpp"

namespace ringloader::ipc {

std::uint64_t incarnation() {
  return 0;
}

std::uint64_t begin_exposure() {
  return 0;
}

std::uint64_t end_exposure() {
  return 0;
}

std::vector<std::uint64_t> living_forks() {
  return {};
}

ForkRule close_in_children(NativeHandle /*handle*/) {
  return {};
}

void keep_in_children(std::span<std::byte> /*pages*/) {}

std::size_t page_size() {
  return 4096;
}

ForkRule keep_private(std::span<std::byte> pages, const Handle& /*segment*/,
                      std::size_t /*offset*/) {
  return {ForkRule(), pages.data()};
}

}  // namespace ringloader::ipc
