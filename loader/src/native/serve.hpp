#pragma once

#include <tuple>

#include "ringloader/ipc/handle.hpp"
#include "ringloader/source.hpp"

namespace ringloader::detail {

/// The request of a Start message: the factory of a spawned worker, and its arguments.
using FactoryCall = std::tuple<std::string, Buffer>;

/// A worker's life. A forked one has its `recipe`.
void serve(ipc::ProcessId parent, ipc::Handle channel, const Recipe* recipe);

/// Throws std::logic_error with the reason, if workers spawned for `recipe` would not work.
void check_spawnable(const Recipe& recipe);

}  // namespace ringloader::detail
