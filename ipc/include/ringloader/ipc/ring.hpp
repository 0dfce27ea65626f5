// A queue in shared memory, for one producer and one consumer.
//
//   written_  counts pushes. The producer alone stores it, after the item: that store publishes.
//   read_     counts pops. The consumer alone stores it, after it has copied the item out.
//
// A producer that dies in mid-push has published nothing, and no lock exists to be left held.
// Both counters are sequentially consistent, which WaitFlag (doorbell.hpp) relies on.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

namespace ringloader::ipc {

inline constexpr std::size_t kCacheLine = 64;

template <typename Item, std::size_t Capacity>
class Ring {
  static_assert(std::is_trivially_copyable_v<Item>);
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

 public:
  /// False if the ring is full.
  bool push(const Item& item) {
    const std::uint64_t position = written_.load(std::memory_order_relaxed);
    if (position - read_.load() >= Capacity) return false;  // SYNC: item consumed
    items_[position % Capacity] = item;
    written_.store(position + 1);  // SYNC: item published
    return true;
  }

  std::optional<Item> pop() {
    const std::uint64_t position = read_.load(std::memory_order_relaxed);
    if (position == written_.load()) return std::nullopt;  // SYNC: item published
    const Item item = items_[position % Capacity];
    read_.store(position + 1);  // SYNC: item consumed
    return item;
  }

  bool empty() const { return read_.load() == written_.load(); }

 private:
  alignas(kCacheLine) std::atomic<std::uint64_t> written_{0};
  alignas(kCacheLine) std::atomic<std::uint64_t> read_{0};
  alignas(kCacheLine) std::array<Item, Capacity> items_{};
};

}  // namespace ringloader::ipc
