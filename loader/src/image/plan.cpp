#include "plan.hpp"

#include <algorithm>

namespace ringloader::image {
namespace {

// Takes the steps from last to first. Each turns the needed part of its output into that of its
// input, whose whole shape is `in`.
struct Planner {
  Shape in;
  Interval columns, rows;
  std::vector<Operation> operations;

  void operator()(const Crop& crop) { shift(crop.region.left, crop.region.top, {}); }
  void operator()(const Pad& pad) { shift(-pad.left, -pad.top, pad); }

  void operator()(const Resize& resize) {
    if (resize.filter == Filter::kNearest) {
      return pick({Picks::nearest(in.width, resize.width, columns),
                   Picks::nearest(in.height, resize.height, rows)});
    }
    if (resize.vertical_first) pass<HorizontalPass>(in.width, resize.width, columns, resize.filter);
    pass<VerticalPass>(in.height, resize.height, rows, resize.filter);
    if (!resize.vertical_first)
      pass<HorizontalPass>(in.width, resize.width, columns, resize.filter);
  }

  void operator()(FlipLeftRight flip) {
    columns.first = in.width - columns.first - columns.size;
    operations.emplace_back(flip);
  }

  void operator()(FlipTopBottom flip) {
    rows.first = in.height - rows.first - rows.size;
    operations.emplace_back(flip);
  }

  // It needs the mean of the whole image.
  void operator()(Contrast contrast) {
    operations.emplace_back(Keep{needed()});
    operations.emplace_back(contrast);
    columns = {0, in.width};
    rows = {0, in.height};
  }

  template <typename OnEachPixel>
  void operator()(OnEachPixel step) {
    operations.emplace_back(step);
  }

  Region needed() const { return {columns.first, rows.first, columns.size, rows.size}; }

  void shift(int right, int down, const Pad& outside) {
    columns.first += right;
    rows.first += down;
    const auto within = [](Interval part, int size) {
      return part.first >= 0 && part.first + part.size <= size;
    };
    if (within(columns, in.width) && within(rows, in.height)) return;
    pick({Picks::padded(in.width, columns, outside.mode),
          Picks::padded(in.height, rows, outside.mode), outside.fill});
  }

  void pick(Pick operation) {
    columns = operation.columns.inputs;
    rows = operation.rows.inputs;
    operations.emplace_back(std::move(operation));
  }

  template <typename Pass>
  void pass(int size, int new_size, Interval& part, Filter filter) {
    if (size == new_size) return;
    Weights weights(size, new_size, part, filter);
    part = weights.inputs();
    operations.emplace_back(Pass{std::move(weights)});
  }
};

}  // namespace

Plan make_plan(Shape source, std::span<const Step> steps) {
  std::vector<Shape> shapes(steps.size() + 1, source);
  for (std::size_t at = 0; at < steps.size(); ++at) {
    shapes[at + 1] = shape_after(shapes[at], steps.subspan(at, 1));
  }
  Planner planner{{}, {0, shapes.back().width}, {0, shapes.back().height}, {}};
  planner.operations.reserve(steps.size() + 1);
  for (std::size_t at = steps.size(); at-- > 0;) {
    planner.in = shapes[at];
    std::visit(planner, steps[at]);
  }
  std::ranges::reverse(planner.operations);
  return {planner.needed(), std::move(planner.operations)};
}

}  // namespace ringloader::image
