#pragma once

#include "python.hpp"
#include "ringloader/batch/payload.hpp"

namespace ringloader::python {

/// The value that encode() was given. Its tensors and arrays lie in the payload's storages.
py::object decode(const engine::Payload& payload);

/// The pickle and the leaves that encode_pickled() was given.
py::tuple decode_pickled(const engine::Payload& payload);

}  // namespace ringloader::python
