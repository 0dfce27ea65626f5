#pragma once

#include "batch_memory.hpp"
#include "python.hpp"

namespace ringloader::python {

/// What torch's default_collate gives for `samples`, with its tensors in `memory`. Any column that
/// is not plain and uniform goes to `torch_collate`, errors included.
py::object collate(BatchMemory& memory, const py::list& samples, const py::function& torch_collate);

/// What default_collate gives for the rows `indices` of a TensorDataset's `tensors`. None unless
/// all are plain, and every index is an int in range.
py::object gather(BatchMemory& memory, const py::tuple& tensors, const py::list& indices);

}  // namespace ringloader::python
