#pragma once

#include <mutex>
#include <vector>

#include "ringloader/batch/payload.hpp"
#include "ringloader/memory/slot_pool.hpp"

namespace ringloader::engine {

/// The pieces of memory that one task may write.
using SlotLeases = std::vector<Lease>;

/// Sizes one loader's slots from its recent batches. Any thread may call it.
class SlotSizer {
 public:
  SlotSizer() = default;
  SlotSizer(const SlotSizer&) = delete;
  ~SlotSizer() { rest(); }

  /// Lends from `pool` from now on, and has it keep memory for `in_flight` slots.
  void prepare(SlotPool& pool, std::size_t in_flight);
  /// Lets the pool give that memory back.
  void rest();

  /// A slot in one or two pieces, the first of at least `request_size` bytes.
  SlotLeases lend(std::size_t request_size);
  /// One more piece, for a worker that has run out.
  Lease extend(const SlotLeases& leases, std::uint64_t size);
  void learn(const Payload& batch);

  SlotPool::Usage usage();

 private:
  SlotPool& pool();

  std::mutex mutex_;
  SlotPool* pool_ = &plain_pool();
  std::uint64_t in_flight_ = 0;
  std::uint64_t batch_size_ = 0;
  std::uint64_t largest_storage_ = 0;
  std::uint64_t expected_ = 0;
};

}  // namespace ringloader::engine
