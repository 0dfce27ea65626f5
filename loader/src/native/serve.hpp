#pragma once

#include <tuple>

#include "input_log.hpp"
#include "progress.hpp"
#include "ringloader/ipc/handle.hpp"
#include "ringloader/source.hpp"

namespace ringloader::detail {

/// The request of a Start message: the factory of a spawned worker, and its arguments.
using FactoryCall = std::tuple<std::string, Buffer>;

/// The request of a BeginEpoch message. The flag says whether bad samples are left out.
using EpochArgument = std::tuple<Numbering, bool, std::optional<InputLogAddress>>;

/// Whether this thread runs main(), or a worker's loop.
bool is_main_thread();

/// A worker's life. A forked one has its `recipe`.
void serve(ipc::ProcessId parent, ipc::Handle channel, const Recipe* recipe);

/// Throws std::logic_error with the reason, if workers spawned for `recipe` would not work.
void check_spawnable(const Recipe& recipe);

}  // namespace ringloader::detail
