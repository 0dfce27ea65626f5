#include "ringloader/cache/budget.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "ringloader/ipc/available_memory.hpp"
#include "ringloader/ipc/per_process.hpp"

namespace ringloader::engine {

struct Budget::Shared {
  std::uint64_t limit;
  std::atomic<std::uint64_t> used;
};

std::shared_ptr<Budget> Budget::of_this_process() {
  struct Current {
    std::mutex mutex;
    std::weak_ptr<Budget> budget;
  };
  auto& current = ipc::per_process<Current>();
  const std::scoped_lock lock(current.mutex);
  auto budget = current.budget.lock();
  if (!budget) current.budget = budget = std::make_shared<Budget>(ipc::available_memory() / 2);
  return budget;
}

Budget::Budget(std::uint64_t limit) : Budget(ipc::Segment::create(sizeof(Shared))) {
  shared().limit = limit;
}

Budget::Shared& Budget::shared() const {
  return *reinterpret_cast<Shared*>(view_.data());
}

std::uint64_t Budget::limit() const {
  return shared().limit;
}

// Other programs, and ranks that are not known as such, may have taken the memory meanwhile. Asking
// the OS is slow, so that is done once for each step, and the step is not passed while it is short.
bool Budget::take(std::uint64_t size) const {
  constexpr std::uint64_t kStep = std::uint64_t{64} << 20;
  std::uint64_t used = shared().used.load();
  do {
    if (size > limit() - used) return false;
    const bool passes_step = used / kStep != (used + size) / kStep;
    if (passes_step && ipc::available_memory() < size + (limit() / 4)) return false;
  } while (!shared().used.compare_exchange_weak(used, used + size));
  return true;
}

void Budget::give(std::uint64_t size) const {
  std::uint64_t used = shared().used.load();
  while (!shared().used.compare_exchange_weak(used, used - std::min(used, size))) continue;
}

}  // namespace ringloader::engine
