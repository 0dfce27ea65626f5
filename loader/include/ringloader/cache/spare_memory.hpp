#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "ringloader/batch/payload.hpp"

namespace ringloader::engine {

/// Keeps the memory of the last few large storages for the next ones. The C heap would split it or
/// return it to the OS, and to fault it in again takes longer than to fill it. No lock is taken,
/// since a fork could catch it held.
class SpareMemory : public std::enable_shared_from_this<SpareMemory> {
 public:
  SpareMemory() = default;
  SpareMemory(const SpareMemory&) = delete;
  ~SpareMemory();

  /// The storage may outlive this object, which a std::shared_ptr must own.
  Storage allocate(std::size_t size);

 private:
  void keep(std::unique_ptr<Storage> block);

  std::array<std::atomic<Storage*>, 4> blocks_{};
  std::atomic<std::size_t> next_{0};
};

}  // namespace ringloader::engine
