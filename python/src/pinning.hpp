#pragma once

#include "python.hpp"
#include "ringloader/pinning/pinner.hpp"

namespace ringloader::python {

/// The engine's options for a `Pinning` of the package.
engine::Pinner::Options pinning_options(py::handle pinning);

/// What the pin thread has built of the payload, or else the payload decoded.
py::object open_batch(const engine::Payload& payload);

}  // namespace ringloader::python
