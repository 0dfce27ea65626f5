#pragma once

#include <map>

#include "ringloader/batch/payload.hpp"
#include "ringloader/ipc/handle_queue.hpp"
#include "ringloader/memory/slot_sizer.hpp"

namespace ringloader::engine {

/// What one worker still refers to.
using Kept = std::map<Extent, Lease>;

/// Turns the slot into a payload: each large storage gets a lease, small ones are copied out, and
/// the rest stays in `leases` or has been freed. If the manifest at `place` is not sound, throws
/// CorruptBatch before it changes anything.
Payload unpack(SlotLeases& leases, const Extent& place, Kept& kept,
               const ipc::HandleQueue& handles = {});

}  // namespace ringloader::engine
