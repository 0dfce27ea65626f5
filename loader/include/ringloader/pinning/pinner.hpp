#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>

#include "ringloader/batch/payload.hpp"
#include "ringloader/memory/slot_sizer.hpp"
#include "ringloader/pinning/route.hpp"

namespace ringloader::engine {

/// Makes one loader's batches pinned, by the route that RINGLOADER_PIN names and the machine
/// allows.
class Pinner {
 public:
  /// Gives memory from torch's pinned allocator: `data` and `owner`, for each size. It runs on the
  /// pin thread, except for a batch that was under way when the route changed.
  using Allocator = std::function<std::vector<Storage>(const std::vector<std::size_t>& sizes,
                                                       bool on_pin_thread)>;

  /// Makes the front end's object for a batch, on the pin thread, and pins its tensors as torch
  /// does. Those that the direct route has pinned need no copy.
  using Builder = std::function<std::shared_ptr<void>(const Payload&)>;
  /// Runs `body` on a new thread. The result is ready once that has run and dropped it.
  using ThreadStarter = std::function<std::future<void>(std::function<void()> body)>;

  /// Set `allocate` or `build`.
  struct Options {
    Allocator allocate;
    std::optional<int> cuda_device;  ///< Empty for any other accelerator.
    Builder build{};
    ThreadStarter start_thread{};       ///< For a pin thread that is not a native one.
    void (*request_fence)() = nullptr;  ///< See DeviceGuard::Requester.
    bool on_main_thread = true;         ///< False if another thread is known to drive the iterator.
  };

  /// Points `sizer` at the pool that suits the route.
  Pinner(Options options, SlotSizer& sizer, std::size_t in_flight);

  PinRoute route() const { return route_; }

  /// On the pin thread: first, and then for each batch. The direct route leaves tensors that were
  /// copied out of the ring to the front end.
  void enter_thread() const;
  void pin(Payload& payload);
  /// On the loop's thread, as the batch leaves.
  void hand_over(Payload& payload);

  /// Before each batch, outside graph capture: starts freeing the slots that the loop has dropped.
  /// The main thread may be capturing at any time, so another thread leaves the direct route.
  void fence(bool on_main_thread);
  /// Whether it has ever been on the direct route.
  bool needs_fence() const { return needs_fence_; }
  /// Lets slots be reused while a device reads them. It is the control of the race test.
  void switch_guard_off() { guarded_ = false; }
  /// What to tell the user. Each reason for falling back is given once in a process.
  std::optional<std::string> take_warning();

 private:
  /// Leaves the direct route for good.
  void fall_back(const std::string& reason);
  /// Moves the `wanted` storages to registered addresses. False if the batch has to be copied.
  bool pin_in_place(Payload& payload, const std::vector<bool>& wanted);
  void build(Payload& payload);
  void stage(Payload& payload, bool on_pin_thread) const;

  const Options options_;
  SlotSizer& sizer_;
  const std::size_t in_flight_;
  std::atomic<PinRoute> route_;
  bool needs_fence_ = false;
  bool guarded_ = true;
  std::mutex mutex_;
  std::optional<std::string> warning_;
};

}  // namespace ringloader::engine
