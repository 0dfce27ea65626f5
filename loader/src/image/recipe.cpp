#include "ringloader/image/recipe.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

namespace ringloader::image {
namespace {

void require_of_step(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

struct StepChecker {
  static bool has_pixels(steps::Size size) { return size.height > 0 && size.width > 0; }
  static bool is_range(std::array<double, 2> range) {
    return 0 <= range[0] && range[0] <= range[1] && std::isfinite(range[1]);
  }

  void operator()(const steps::Resize& step) const {
    require_of_step(has_pixels(step.size), "Resize needs a size above 0");
  }
  void operator()(const steps::CenterCrop& step) const {
    require_of_step(has_pixels(step.size), "CenterCrop needs a size above 0");
  }
  void operator()(const steps::RandomCrop& step) const {
    require_of_step(has_pixels(step.size) && step.padding >= 0,
                    "RandomCrop needs a size above 0, and a padding that is not negative");
  }
  void operator()(const steps::RandomResizedCrop& step) const {
    require_of_step(has_pixels(step.size), "RandomResizedCrop needs a size above 0");
    require_of_step(is_range(step.scale) && is_range(step.ratio) && step.ratio[0] > 0,
                    "RandomResizedCrop needs a positive scale and ratio, each as {least, most}");
  }
  void operator()(const steps::ColorJitter& step) const {
    require_of_step(step.brightness >= 0 && step.contrast >= 0 && step.saturation >= 0 &&
                        step.hue >= 0 && step.hue <= 0.5,
                    "ColorJitter needs amounts that are not negative, and a hue of at most 0.5");
  }
  void operator()(const steps::Grayscale& step) const {
    require_of_step(step.num_output_channels == 1 || step.num_output_channels == 3,
                    "Grayscale gives 1 or 3 channels");
  }
  void operator()(const steps::Normalize& step) const {
    for (const std::size_t count : {step.mean.size(), step.std.size()}) {
      require_of_step(count == 1 || count == 3, "Normalize needs lists of 1 or 3 numbers");
    }
    require_of_step(std::ranges::count(step.std, 0.0) == 0, "Normalize cannot divide by 0");
  }
  template <typename Chance>
    requires requires(Chance step) { step.p; }
  void operator()(const Chance& step) const {
    require_of_step(step.p >= 0 && step.p <= 1, "a random step needs a p from 0 to 1");
  }
  void operator()(const steps::ToTensor& /*step*/) const {}
};

// Python rounds a half to the even number. Anything too large for an image stays too large.
int round_as_python(double value) {
  return static_cast<int>(std::nearbyint(std::min(value, 1e9)));
}

// Makes torchvision's draws, in its order.
class StepDrawer {
 public:
  StepDrawer(Shape shape, Draws& draws) : shape_(shape), draws_(draws) {}

  std::vector<Step> take() { return std::move(drawn_); }

  void operator()(const steps::Resize& step) {
    steps::Size size = step.size;
    if (step.keeps_ratio) {
      const double shorter = std::min(shape_.width, shape_.height);
      const double longer = std::max(shape_.width, shape_.height);
      int& side = shape_.width <= shape_.height ? size.height : size.width;
      side = static_cast<int>(std::min(side * longer / shorter, 1e9));
    }
    resize(size, step.filter);
  }

  void operator()(const steps::CenterCrop& step) {
    const auto start = [](int have, int want) {
      return want > have ? -((want - have) / 2) : round_as_python((have - want) / 2.0);
    };
    const auto [height, width] = step.size;
    add(Crop{{start(shape_.width, width), start(shape_.height, height), width, height}});
  }

  void operator()(const steps::RandomCrop& step) {
    const int padding = step.padding;
    if (padding > 0) add(Pad{padding, padding, padding, padding, step.padding_mode});
    const auto [height, width] = step.size;
    if (height > shape_.height || width > shape_.width) {
      throw std::invalid_argument("RandomCrop's size is larger than the image, which is " +
                                  std::to_string(shape_.height) + " high and " +
                                  std::to_string(shape_.width) + " wide");
    }
    if (height < shape_.height || width < shape_.width) add(Crop{anywhere(width, height)});
  }

  void operator()(const steps::RandomResizedCrop& step) {
    add(Crop{region_for(step)});
    resize(step.size, step.interpolation);
  }

  void operator()(const steps::RandomHorizontalFlip& step) {
    if (happens(step.p)) add(FlipLeftRight{});
  }

  void operator()(const steps::RandomVerticalFlip& step) {
    if (happens(step.p)) add(FlipTopBottom{});
  }

  void operator()(const steps::ColorJitter& step) {
    const std::array<int, 4> order = draws_.permutation();
    const auto factor = [&](double amount) {
      return draws_.uniform(std::max(1 - amount, 0.0), 1 + amount);
    };
    std::array<std::optional<Step>, 4> changes;
    if (step.brightness > 0) changes[0] = Brightness{factor(step.brightness)};
    if (step.contrast > 0) changes[1] = Contrast{factor(step.contrast)};
    if (step.saturation > 0) changes[2] = Saturation{factor(step.saturation)};
    if (step.hue > 0) {
      const auto shift = static_cast<int>(255.0 * draws_.uniform(-step.hue, step.hue));
      changes[3] = Hue{static_cast<std::uint8_t>(shift)};
    }
    for (const int place : order) {
      if (changes.at(place)) add(*changes[place]);
    }
  }

  void operator()(const steps::Grayscale& step) { add(Grayscale{step.num_output_channels}); }

  void operator()(const steps::RandomGrayscale& step) {
    if (happens(step.p)) add(Grayscale{shape_.channels});
  }

  // The table does their work.
  void operator()(const steps::ToTensor& /*step*/) const {}
  void operator()(const steps::Normalize& /*step*/) const {}

 private:
  void add(const Step& step) {
    shape_ = shape_after(shape_, std::span(&step, 1));
    drawn_.push_back(step);
  }

  // The order of the passes is that of Pillow 12.3.
  void resize(steps::Size size, Filter filter) {
    const bool is_a_strip = shape_.height > std::int64_t{100} * shape_.width;
    add(Resize{size.width, size.height, filter, is_a_strip && size.height < shape_.height});
  }

  bool happens(double chance) { return draws_.uniform(0, 1) < static_cast<float>(chance); }

  Region anywhere(int width, int height) {
    const int top = draws_.up_to(shape_.height - height);
    return {draws_.up_to(shape_.width - width), top, width, height};
  }

  Region region_for(const steps::RandomResizedCrop& step) {
    const auto [least, most] = step.ratio;
    const float low = draws_.log(static_cast<float>(least));
    const float high = draws_.log(static_cast<float>(most));
    int width = shape_.width;
    int height = shape_.height;
    for (int attempt = 0; attempt < 10; ++attempt) {
      const double area = 1.0 * width * height * draws_.uniform(step.scale[0], step.scale[1]);
      const double ratio = draws_.exp(draws_.uniform(low, high));
      const int across = round_as_python(std::sqrt(area * ratio));
      const int down = round_as_python(std::sqrt(area / ratio));
      if (0 < across && across <= width && 0 < down && down <= height) {
        return anywhere(across, down);
      }
    }
    const double ratio = 1.0 * width / height;
    if (ratio < least) height = round_as_python(width / least);
    if (ratio > most) width = round_as_python(height * most);
    return {(shape_.width - width) / 2, (shape_.height - height) / 2, width, height};
  }

  Shape shape_;
  Draws& draws_;
  std::vector<Step> drawn_;
};

// Nothing if a Normalize is for more channels.
std::optional<Table> table_of_floats(const std::vector<steps::Step>& list, std::size_t channels) {
  std::vector<float> values(channels * 256);
  for (std::size_t at = 0; at < values.size(); ++at)
    values[at] = static_cast<float>(at % 256) / 255;
  for (const steps::Step& step : list) {
    const auto* normalize = std::get_if<steps::Normalize>(&step);
    if (normalize == nullptr) continue;
    const auto& [means, deviations] = *normalize;
    if (std::max(means.size(), deviations.size()) > channels) return std::nullopt;
    for (std::size_t at = 0; at < values.size(); ++at) {
      values[at] -= static_cast<float>(means[at / 256 % means.size()]);
      values[at] /= static_cast<float>(deviations[at / 256 % deviations.size()]);
    }
  }
  return Table(std::as_bytes(std::span(values)), static_cast<int>(channels));
}

}  // namespace

Recipe::Recipe(std::vector<steps::Step> list) : steps_(std::move(list)) {
  for (const steps::Step& step : steps_) {
    std::visit(StepChecker(), step);
    require_of_step(std::holds_alternative<steps::Normalize>(step) == gives_floats_,
                    "Normalize must come after ToTensor, and every other step before it");
    gives_floats_ = gives_floats_ || std::holds_alternative<steps::ToTensor>(step);
  }
  if (!gives_floats_) return;
  grey_table_ = table_of_floats(steps_, 1);
  colour_table_ = table_of_floats(steps_, 3);
}

std::vector<Step> Recipe::draw(Shape shape, Draws& draws) const {
  StepDrawer drawer(shape, draws);
  for (const steps::Step& step : steps_) std::visit(drawer, step);
  return drawer.take();
}

const Table* Recipe::table(int channels) const {
  if (!gives_floats_) return nullptr;
  const std::optional<Table>& table = channels == 1 ? grey_table_ : colour_table_;
  require_of_step(table.has_value(), "Normalize has 3 numbers, but the image has 1 channel");
  return &*table;
}

}  // namespace ringloader::image
