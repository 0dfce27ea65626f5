// This file alone is compiled for AVX2, so it uses no inline function that another file has too.
#include "../float_kernels.hpp"
#include "colour.hpp"
#include "layout.hpp"
#include "resize.hpp"

namespace ringloader::image {

constinit const Kernels kAvx2Kernels{
    .name = "avx2",
    .split = avx2::split,
    .merge = avx2::merge,
    .look_up = avx2::look_up,
    .look_up_pixels = avx2::look_up_pixels,
    .normalise = avx2::normalise,
    .reverse = avx2::reverse,
    .resize_horizontally = avx2::resize_horizontally,
    .resize_vertically = avx2::resize_vertically,
    .to_grey = avx2::to_grey,
    .sum = avx2::sum,
    .blend = in_floats::blend<avx2::Floats>,
    .blend_fixed = avx2::blend_fixed,
    .shift_hue = in_floats::shift_hue<avx2::Floats>,
};

}  // namespace ringloader::image
