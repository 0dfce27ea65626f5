// Where the pixels of a step's output come from, along one axis.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels.hpp"
#include "ringloader/image/steps.hpp"

namespace ringloader::image {

struct Interval {
  int first = 0;
  int size = 0;
};

/// Each output is a copy of one input, or is filled.
struct Picks {
  static constexpr int kFill = -1;

  Interval inputs;         ///< It holds all that are picked, and is never empty.
  std::vector<int> index;  ///< For each output, counted from `inputs.first`.

  /// The outputs are positions on the input's own axis, and may lie outside its `size`.
  static Picks padded(int size, Interval outputs, PadMode mode);
  static Picks nearest(int size, int new_size, Interval outputs);
};

/// Each output is a weighted sum of inputs.
class Weights {
 public:
  Weights(int size, int new_size, Interval outputs, Filter filter);

  Interval inputs() const { return inputs_; }
  /// They count from the first of the inputs.
  Taps taps() const;

 private:
  template <typename Curve>
  void compute(int size, int new_size, int first_output, double radius, Curve curve);
  void split_in_halves();

  Interval inputs_;
  int outputs_;
  int most_ = 0;
  std::size_t stride_;
  std::vector<int> first_, count_;
  std::vector<std::int32_t> weights_, high_, low_;
};

}  // namespace ringloader::image
