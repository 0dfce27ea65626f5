#pragma once

#include "python.hpp"
#include "ringloader/workers/child/slot.hpp"

namespace ringloader::python {

/// What torch's default_collate gives for `samples`, with Stacked objects in the slot in place of
/// tensors. Any column that is not plain and uniform goes to `torch_collate`, errors included.
py::object collate(engine::Slot& slot, const py::list& samples, const py::function& torch_collate);

/// What default_collate gives for the rows `indices` of a TensorDataset's `tensors`. None unless
/// all are plain, and every index is an int in range.
py::object gather(engine::Slot& slot, const py::tuple& tensors, const py::list& indices);

}  // namespace ringloader::python
