// Works back from the result to the source, to find the part of each step's output that is needed.
#pragma once

#include <array>
#include <span>
#include <variant>
#include <vector>

#include "axes.hpp"
#include "ringloader/image/steps.hpp"

namespace ringloader::image {

struct Pick {
  Picks columns, rows;
  std::array<Byte, 3> fill{};
};

struct HorizontalPass {
  Weights weights;
};

struct VerticalPass {
  Weights weights;
};

/// Drops what the operation before it needed, and those after it do not.
struct Keep {
  Region region;
};

/// Each operation is given just the pixels that it needs, so a crop takes none.
using Operation = std::variant<Pick, HorizontalPass, VerticalPass, Keep, FlipLeftRight,
                               FlipTopBottom, Brightness, Contrast, Saturation, Hue, Grayscale>;

struct Plan {
  Region source;
  std::vector<Operation> operations;
};

Plan make_plan(Shape source, std::span<const Step> steps);

}  // namespace ringloader::image
