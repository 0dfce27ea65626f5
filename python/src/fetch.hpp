#pragma once

#include "batch_memory.hpp"
#include "python.hpp"

namespace ringloader::python {

/// The list of `dataset[key]` for each key. None if a worker's batch is cancelled on the way.
/// A sample that raises is left out if `on_error(key, exception)` is true.
///
/// With `will_stack()`, each large tensor or array is moved to its row of the batch while it is
/// still in the cache, and its sample gets a view of that row in its place. That is done only where
/// nothing else refers to it, so that no program can tell.
py::object fetch(BatchMemory& memory, py::handle dataset, const py::iterable& keys,
                 py::handle will_stack, py::handle on_error);

/// The rows of a new batch of `count` tensors like `like`, which must be plain and packed, for a
/// dataset to fill during fetch(). If the samples hold exactly these, collate() copies nothing.
py::list reserve_rows(BatchMemory& memory, py::handle like, std::size_t count);

}  // namespace ringloader::python
