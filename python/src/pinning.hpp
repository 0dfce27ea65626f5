#pragma once

#include "python.hpp"
#include "ringloader/pinning/pinner.hpp"

namespace ringloader::python {

/// The engine's options for an object with `allocate()` and `cuda_device`.
engine::Pinner::Options pinning_options(py::handle pinning);

}  // namespace ringloader::python
