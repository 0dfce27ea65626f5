// The ring's memory. Only the parent allocates, and the ledger is in its private memory, so no
// death can corrupt it. A range is in one of these states:
//
//   cold --take--> leased --end of lease--> [on_device_] --> [in_forks_] --> warm --take--> leased
//     ^                                                                       |
//     +---------------------------- past the cap -----------------------------+
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "ringloader/ipc/fork.hpp"
#include "ringloader/ipc/wait.hpp"
#include "ringloader/memory/lease.hpp"

namespace ringloader::engine {

/// No batch may be larger.
inline constexpr std::uint64_t kMaxBatchSize = std::uint64_t{256} << 30;

class SlotPool {
 public:
  struct Options {
    std::uint64_t least_chunk = std::uint64_t{256} << 20;
    /// This much idle memory is always kept.
    std::uint64_t least_cap = std::uint64_t{4} << 20;
    /// Chunks are backed whole and closed whole, as registering them with CUDA requires.
    bool whole_chunks = false;
  };

  struct DeviceUse {
    /// Running totals: the bytes of ended leases that a device could read, and those freed since.
    std::uint64_t dropped = 0;
    std::uint64_t freed = 0;
    bool has_surplus = false;  ///< close_surplus() would close a chunk.
    bool in_epoch = false;     ///< Some user keeps memory until further notice.
  };

  struct Usage {
    std::uint64_t in_use = 0;
    std::uint64_t in_forks = 0;  ///< The part of that which only forked children can still read.
    std::uint64_t idle = 0;
    std::size_t chunks = 0;
  };

  SlotPool() = default;
  explicit SlotPool(Options options) : options_(options) {}

  /// `size` bytes. Rather than grow, it gives a shorter range of at least `least` bytes. Throws
  /// std::system_error if the OS refuses; it never waits for a lease to end.
  Lease take(std::uint64_t size, std::uint64_t least);
  Lease take(std::uint64_t size) { return take(size, size); }

  /// Keeps up to `size` idle bytes for the sake of `user`, until the first tidy() after `until`; 0
  /// withdraws that. The largest wish sets the cap, so that loaders that take turns share one ring.
  void expect(std::uint64_t user, std::uint64_t size, ipc::Deadline until = ipc::kNever);
  /// Frees what forked children no longer hold, and returns memory past the cap to the OS.
  void tidy();
  /// When tidy() should be called next.
  ipc::Deadline next_expiry() const;

  DeviceUse device_use() const;
  /// Frees the leases that a device could read, and that had ended when the count was `dropped`.
  void free_dropped(std::uint64_t dropped);
  /// Closes idle chunks past the cap. Nothing else closes one that is registered with CUDA.
  void close_surplus();
  /// `listener` is called after anything that may have changed device_use().
  void on_device_change(void (*listener)()) { device_listener_ = listener; }

  /// `listener` is called after memory has gone back to the OS, and when whoever waits for
  /// next_expiry() should ask again.
  void on_change(void (*listener)()) { listener_ = listener; }
  Usage usage() const;

 private:
  friend class Lease;

  class Change;

  /// An ended lease, with the forks made while the user could read it.
  struct Ended {
    Extent extent;
    ipc::ForkRange forks;
  };

  struct Wish {
    std::uint64_t size;
    ipc::Deadline until;
  };

  void end_lease(const Extent& extent, std::optional<std::uint64_t> first_fork, bool device_reads);
  void settle(const Ended& lease);
  void free(const Extent& extent);
  void free_what_forks_left();
  void grow(std::uint64_t size);
  void add_chunk(std::uint64_t size);
  void set_cap();
  ipc::Deadline first_expiry() const;
  void trim(Change& change, bool unregisters = false);
  bool close_an_idle_chunk(Change& change, bool unregisters);
  bool cool_a_range(std::uint64_t excess);

  const Options options_{};
  ipc::Origin origin_;
  mutable std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<Chunk>> chunks_;
  RangeSet warm_;
  RangeSet cold_;
  std::deque<Ended> on_device_;
  std::uint64_t dropped_ = 0;
  std::uint64_t freed_ = 0;
  std::vector<Ended> in_forks_;
  std::map<std::uint64_t, Wish> wishes_;
  std::uint64_t cap_ = options_.least_cap;
  std::atomic<void (*)()> listener_{nullptr};
  std::atomic<void (*)()> device_listener_{nullptr};
};

/// The pools of this process. They outlive epochs, workers and loaders.
SlotPool& plain_pool();
SlotPool& pinned_pool();

}  // namespace ringloader::engine
