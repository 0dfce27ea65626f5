#include "ringloader/workers/child/claims.hpp"

#include <optional>

namespace ringloader::engine {

std::shared_ptr<void> Claims::hold(const Extent& extent, std::shared_ptr<ChunkView> chunk) {
  std::byte* data = chunk->at(extent);
  return {data, [log = log_, extent, chunk = std::move(chunk), origin = ipc::Origin(),
                 first_fork = ipc::begin_exposure()](const std::byte* start) {
            if (origin.inherited()) return;
            const ipc::ForkRange forks{first_fork, ipc::end_exposure()};
            const std::scoped_lock lock(log->mutex);
            log->dropped.push_back({start, extent, forks});
          }};
}

std::vector<Claims::Dropped> Claims::take_dropped() {
  const std::scoped_lock lock(log_->mutex);
  std::vector<Dropped> free;
  std::optional<std::vector<std::uint64_t>> living;
  std::erase_if(log_->dropped, [&](const Dropped& claim) {
    if (!claim.forks.empty()) {
      if (!living) living = ipc::living_forks();
      if (claim.forks.any_of(*living)) return false;
    }
    free.push_back(claim);
    return true;
  });
  return free;
}

}  // namespace ringloader::engine
