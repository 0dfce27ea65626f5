#pragma once

#include <vector>

#include "ringloader/batch/payload.hpp"

namespace ringloader::engine {

/// For each storage, whether it holds exactly one tensor that fills it, and that occurs once in the
/// batch, as an item of lists, tuples and dicts. Torch's pinning gives any other tensor a copy of
/// another shape, or one for each occurrence, or none. In a pickled batch there is no telling.
std::vector<bool> find_sole_tensors(const Payload& payload);

}  // namespace ringloader::engine
