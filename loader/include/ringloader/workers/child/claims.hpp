#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ringloader/ipc/fork.hpp"
#include "ringloader/workers/child/mailbox.hpp"

namespace ringloader::engine {

/// Learns when the user's code in a worker has let go of memory in a slot. It costs nothing for a
/// claim that is still held, however many there are.
class Claims {
 public:
  struct Dropped {
    const std::byte* data;
    Extent extent;
    ipc::ForkRange forks;
  };

  /// What holds the claim. It may be dropped on any thread, at any time.
  std::shared_ptr<void> hold(const Extent& extent, std::shared_ptr<ChunkView> chunk);
  /// The claims that have been dropped since the last call, and that no forked child can read.
  std::vector<Dropped> take_dropped();

 private:
  struct Log {
    std::mutex mutex;
    std::vector<Dropped> dropped;
  };

  std::shared_ptr<Log> log_ = std::make_shared<Log>();
};

}  // namespace ringloader::engine
