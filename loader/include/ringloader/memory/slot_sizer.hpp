#pragma once

#include <mutex>
#include <vector>

#include "ringloader/batch/payload.hpp"
#include "ringloader/memory/idle_time.hpp"
#include "ringloader/memory/slot_pool.hpp"

namespace ringloader::engine {

/// The pieces of memory that one task may write.
using SlotLeases = std::vector<Lease>;

/// Sizes one loader's slots from its recent batches. Any thread may call it.
class SlotSizer {
 public:
  SlotSizer();
  SlotSizer(const SlotSizer&) = delete;

  /// Lends from `pool` from now on, and has it keep memory for `in_flight` slots during epochs.
  void prepare(SlotPool& pool, std::size_t in_flight);
  void begin_epoch();
  /// That epoch has ended. After the last, the pool gives the memory back, unless another begins
  /// within kIdleTime.
  void rest();
  /// The pool gives it back at once.
  void release();

  /// A slot in one or two pieces, the first of at least `request_size` bytes. It has no room for
  /// large storages: the worker asks for those when it is about to write them, so that a task that
  /// only waits for its turn holds little memory.
  SlotLeases lend(std::size_t request_size);
  /// One more piece, for a worker that has run out.
  Lease extend(const SlotLeases& leases, std::uint64_t size);
  void learn(const Payload& batch);

  SlotPool::Usage usage();

 private:
  SlotPool& pool();
  void keep_until(ipc::Deadline until);

  const std::uint64_t id_;
  const ipc::Origin origin_;
  std::mutex mutex_;
  SlotPool* pool_ = &plain_pool();
  std::size_t epochs_ = 0;  // Those under way: a loader may have several iterators.
  std::uint64_t in_flight_ = 0;
  std::uint64_t batch_size_ = 0;
  std::uint64_t slot_size_ = 0;  // This and the next leave the large storages out.
  std::uint64_t largest_storage_ = 0;
  std::uint64_t expected_ = 0;
  ipc::Deadline kept_until_{};
};

}  // namespace ringloader::engine
