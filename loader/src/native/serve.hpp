#pragma once

#include <optional>
#include <tuple>

#include "ringloader/ipc/handle.hpp"
#include "ringloader/source.hpp"

namespace ringloader::detail {

/// A worker's first control message: who it is, and the factory and arguments of a spawned one.
using Briefing = std::tuple<std::size_t, std::size_t, std::uint64_t, std::string, Buffer>;
/// Each later one begins an epoch. With `seed_per_batch` it holds the epoch's seed.
using EpochSeed = std::optional<std::uint64_t>;

/// A worker's life. A forked one has its `recipe`.
void serve(ipc::ProcessId parent, ipc::Handle channel, const Recipe* recipe);

/// Throws std::logic_error with the reason, if workers spawned for `recipe` would not work.
void check_spawnable(const Recipe& recipe);

}  // namespace ringloader::detail
