#pragma once

#include "python.hpp"
#include "ringloader/pipeline/device_queue.hpp"

namespace ringloader::python {

/// The queue that `_core.set_device_queue` has provided for, or null. It is used under the GIL.
std::shared_ptr<engine::DeviceQueue> make_device_queue();

}  // namespace ringloader::python
