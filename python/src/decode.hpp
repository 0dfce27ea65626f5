#pragma once

#include "python.hpp"
#include "ringloader/batch/payload.hpp"
#include "ringloader/cache/sample_reader.hpp"

namespace ringloader::python {

/// The value that encode() was given. Its tensors and arrays lie in the payload's storages.
py::object decode(const engine::Payload& payload);

/// The pickle and the leaves that encode_pickled() was given.
py::tuple decode_pickled(const engine::Payload& payload);

/// The sample that encode_sample() was given, and how often an image occurs in it. Each image is
/// what `make_image` returns for its description and its pixels.
std::pair<py::object, std::size_t> decode_sample(engine::SampleReader reader,
                                                 py::handle make_image);

}  // namespace ringloader::python
