// torchvision's transforms of PIL images, under their own names. With the same random numbers they
// give the same pixels.
#pragma once

#include <array>
#include <optional>
#include <variant>
#include <vector>

#include "ringloader/image/steps.hpp"
#include "ringloader/image/target.hpp"

namespace ringloader::steps {

using image::Filter;
using image::PadMode;

/// One number stands for a square.
struct Size {
  Size(int side) : Size(side, side) {}
  Size(int rows, int columns) : height(rows), width(columns) {}

  int height;
  int width;
};

/// One number is the length of the shorter side. Two are the height and the width.
struct Resize {
  explicit Resize(int shorter_side, Filter interpolation = Filter::kBilinear)
      : size(shorter_side), keeps_ratio(true), filter(interpolation) {}
  Resize(int height, int width, Filter interpolation = Filter::kBilinear)
      : size(height, width), keeps_ratio(false), filter(interpolation) {}

  Size size;
  bool keeps_ratio;
  Filter filter;
};

struct CenterCrop {
  Size size;
};

struct RandomCrop {
  Size size;
  int padding = 0;
  PadMode padding_mode = PadMode::kConstant;
};

struct RandomResizedCrop {
  Size size;
  std::array<double, 2> scale{0.08, 1.0};
  std::array<double, 2> ratio{3.0 / 4.0, 4.0 / 3.0};
  Filter interpolation = Filter::kBilinear;
};

struct RandomHorizontalFlip {
  double p = 0.5;
};

struct RandomVerticalFlip {
  double p = 0.5;
};

struct ColorJitter {
  double brightness = 0;
  double contrast = 0;
  double saturation = 0;
  double hue = 0;
};

struct Grayscale {
  int num_output_channels = 1;
};

struct RandomGrayscale {
  double p = 0.1;
};

/// Gives floats from 0 to 1. Without it, the result has the image's bytes.
struct ToTensor {};

/// Each list has one number, or one for each channel.
struct Normalize {
  std::vector<double> mean;
  std::vector<double> std;
};

using Step =
    std::variant<Resize, CenterCrop, RandomCrop, RandomResizedCrop, RandomHorizontalFlip,
                 RandomVerticalFlip, ColorJitter, Grayscale, RandomGrayscale, ToTensor, Normalize>;

}  // namespace ringloader::steps

namespace ringloader::image {

/// The calls of torch that torchvision's parameters come from. Even its exp() and log() count, as
/// their last bit is not the C library's.
class Draws {
 public:
  virtual ~Draws() = default;

  virtual float uniform(double low, double high) = 0;
  virtual int up_to(int largest) = 0;
  virtual std::array<int, 4> permutation() = 0;
  virtual float exp(float value) = 0;
  virtual float log(float value) = 0;
};

/// A checked list of steps. Any number of threads may use it.
class Recipe {
 public:
  /// Throws std::invalid_argument, with the name of the step that is wrong.
  explicit Recipe(std::vector<steps::Step> list = {});

  /// What the kernels have to do to one image of this shape.
  std::vector<Step> draw(Shape shape, Draws& draws) const;
  /// The floats of a result with this many channels. Null if the recipe gives bytes.
  const Table* table(int channels) const;

 private:
  std::vector<steps::Step> steps_;
  bool gives_floats_ = false;
  std::optional<Table> grey_table_;
  std::optional<Table> colour_table_;
};

}  // namespace ringloader::image
