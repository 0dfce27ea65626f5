// Runs a list of steps on an image. Only the pixels that reach the result are read or computed.
// Any number of threads may do so at once.
#pragma once

#include <span>

#include "ringloader/image/jpeg.hpp"
#include "ringloader/image/pixels.hpp"
#include "ringloader/image/steps.hpp"
#include "ringloader/image/target.hpp"

namespace ringloader::image {

/// Throws std::invalid_argument, and writes nothing, if the arguments do not fit together.
void transform(const Pixels& source, std::span<const Step> steps, const Target& target);

/// Returns false, and writes nothing, if the decoder met damage.
[[nodiscard]] bool transform(Jpeg& source, std::span<const Step> steps, const Target& target);

/// The kernels in use: "avx2", "neon" or "portable". All give the same bytes.
const char* kernels_name();

/// Makes the whole process use the portable kernels, or the fastest again. It is for tests.
void use_portable_kernels(bool portable);

}  // namespace ringloader::image
