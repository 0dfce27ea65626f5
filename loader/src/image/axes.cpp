// The order of the floating-point operations here is part of the result, which must be Pillow's.
#include "axes.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace ringloader::image {
namespace {

int padded_index(int position, int size, PadMode mode) {
  if (position >= 0 && position < size) return position;
  if (mode == PadMode::kConstant) return Picks::kFill;
  if (mode == PadMode::kEdge || size == 1) return std::clamp(position, 0, size - 1);
  const int repeats_edge = mode == PadMode::kSymmetric ? 1 : 0;
  const int period = 2 * (size - 1 + repeats_edge);
  const int phase = (position % period + period) % period;
  return phase < size ? phase : period - repeats_edge - phase;
}

Picks picks_of(std::vector<int> index) {
  int least = std::numeric_limits<int>::max(), greatest = 0;
  for (const int input : index) {
    if (input != Picks::kFill) least = std::min(least, input);
    greatest = std::max(greatest, input);
  }
  least = std::min(least, greatest);
  for (int& input : index) input -= input == Picks::kFill ? 0 : least;
  return {{least, greatest - least + 1}, std::move(index)};
}

double sinc(double x) {
  const double angle = x * std::numbers::pi;
  return x == 0 ? 1 : std::sin(angle) / angle;
}

constexpr auto kBoxCurve = [](double x) { return x > -0.5 && x <= 0.5 ? 1.0 : 0.0; };
constexpr auto kBilinearCurve = [](double x) { return std::max(1 - std::abs(x), 0.0); };
constexpr auto kLanczosCurve = [](double x) {
  return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
};

// Keys's cubic, with a = -1/2.
constexpr auto kBicubicCurve = [](double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
};

// The constants have single precision in Pillow.
constexpr auto kHammingCurve = [](double x) {
  x = std::abs(x);
  if (x == 0) return 1.0;
  return x < 1 ? sinc(x) * (double{0.54F} + double{0.46F} * std::cos(x * std::numbers::pi)) : 0;
};

}  // namespace

Picks Picks::padded(int size, Interval outputs, PadMode mode) {
  std::vector<int> index(outputs.size);
  for (int at = 0; at < outputs.size; ++at)
    index[at] = padded_index(outputs.first + at, size, mode);
  return picks_of(std::move(index));
}

// The position is a running sum from the first output of all, with the rounding that this brings.
Picks Picks::nearest(int size, int new_size, Interval outputs) {
  std::vector<int> index(outputs.size);
  const double scale = static_cast<double>(size) / new_size;
  double position = scale / 2;
  for (int at = -outputs.first; at < outputs.size; ++at) {
    if (at >= 0) index[at] = position < size ? static_cast<int>(position) : kFill;
    position += scale;
  }
  return picks_of(std::move(index));
}

Weights::Weights(int size, int new_size, Interval outputs, Filter filter)
    : outputs_(outputs.size),
      stride_((static_cast<std::size_t>(outputs.size) + 7) / 8 * 8),
      first_(stride_),
      count_(stride_) {
  const auto use = [&](double radius, auto curve) {
    compute(size, new_size, outputs.first, radius, curve);
  };
  switch (filter) {
    case Filter::kNearest:  // It picks, and has no weights.
    case Filter::kBox:
      use(0.5, kBoxCurve);
      break;
    case Filter::kBilinear:
      use(1, kBilinearCurve);
      break;
    case Filter::kHamming:
      use(1, kHammingCurve);
      break;
    case Filter::kBicubic:
      use(2, kBicubicCurve);
      break;
    case Filter::kLanczos:
      use(3, kLanczosCurve);
      break;
  }
  split_in_halves();
}

template <typename Curve>
void Weights::compute(int size, int new_size, int first_output, double radius, Curve curve) {
  const double scale = static_cast<double>(size) / new_size;
  const double stretch = std::max(scale, 1.0), reach = radius * stretch, shrink = 1 / stretch;
  const auto centre = [&](int output) { return (first_output + output + 0.5) * scale; };

  const int outputs = outputs_;
  for (int output = 0; output < outputs; ++output) {
    const double begin = centre(output) - reach + 0.5, end = centre(output) + reach + 0.5;
    first_[output] = std::max(static_cast<int>(begin), 0);
    count_[output] = std::min(static_cast<int>(end), size) - first_[output];
  }
  most_ = (*std::ranges::max_element(count_) + 1) / 2 * 2;
  std::fill(first_.begin() + outputs, first_.end(), first_[outputs - 1]);
  inputs_ = {first_[0], first_[outputs - 1] + count_[outputs - 1] - first_[0]};

  // Outputs are the inner loops, so that the compiler can vectorise them.
  std::vector<double> heights(most_ * stride_), totals(outputs);
  for (int tap = 0; tap < most_; ++tap) {
    for (int output = 0; output < outputs; ++output) {
      const double height = curve((first_[output] + tap - centre(output) + 0.5) * shrink);
      heights[tap * stride_ + output] = tap < count_[output] ? height : 0;
      totals[output] += heights[tap * stride_ + output];
    }
  }
  std::ranges::replace(totals, 0.0, 1.0);
  weights_.resize(heights.size());
  for (std::size_t row = 0; row < heights.size(); row += stride_) {
    for (int output = 0; output < outputs; ++output) {
      const double weight = heights[row + output] / totals[output] * (1 << kWeightBits);
      weights_[row + output] = static_cast<std::int32_t>(weight + std::copysign(0.5, weight));
    }
  }
  const int origin = inputs_.first;
  for (int& first : first_) first -= origin;
}

void Weights::split_in_halves() {
  constexpr int kLowMask = (1 << kLowBits) - 1;
  const auto pack = [](int even, int odd) { return odd * 65536 + (even & 0xFFFF); };
  high_.resize(weights_.size() / 2);
  low_.resize(weights_.size() / 2);
  for (std::size_t row = 0; row < high_.size(); row += stride_) {
    for (std::size_t output = 0; output < stride_; ++output) {
      const int even = weights_[2 * row + output], odd = weights_[2 * row + stride_ + output];
      high_[row + output] = pack(even >> kLowBits, odd >> kLowBits);
      low_[row + output] = pack(even & kLowMask, odd & kLowMask);
    }
  }
}

Taps Weights::taps() const {
  return {outputs_,      most_,         static_cast<std::ptrdiff_t>(stride_),
          first_.data(), count_.data(), weights_.data(),
          high_.data(),  low_.data()};
}

}  // namespace ringloader::image
