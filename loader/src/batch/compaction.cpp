// Slices of one tensor interleave in memory, so their addresses do not say whether they overlap.
// The storage is therefore read as a grid, whose axes are found from the views' strides. Each view
// is a box on that grid, and views share no byte unless their boxes meet.
#include "ringloader/batch/compaction.hpp"

#include <algorithm>
#include <functional>
#include <set>

namespace ringloader::engine {
namespace {

struct Interval {
  std::int64_t begin;
  std::int64_t end;
};

struct Box {
  std::size_t index;
  const View* view;
  std::int64_t offset;
  std::vector<Interval> sides;  // One for each axis.
  std::vector<std::size_t> axis_of_dim;
};

using Boxes = std::vector<Box>;

// The groups of boxes that are joined along one axis.
std::vector<Boxes> split(Boxes boxes, std::size_t axis) {
  std::ranges::sort(boxes, {}, [&](const Box& box) { return box.sides[axis].begin; });
  std::vector<Boxes> groups;
  std::int64_t end = 0;
  for (Box& box : boxes) {
    if (box.sides[axis].begin >= end) groups.emplace_back();
    end = std::max(end, box.sides[axis].end);
    groups.back().push_back(std::move(box));
  }
  return groups;
}

class Grid {
 public:
  // With `flat`, the only axis is that of the bytes.
  Grid(Boxes& boxes, bool flat) {
    std::set<std::int64_t, std::greater<>> strides;
    for (const Box& box : boxes) {
      widest_ = std::max(widest_, static_cast<std::int64_t>(box.view->item_size));
      if (!flat) strides.insert(box.view->strides.begin(), box.view->strides.end());
    }
    for (const std::int64_t step : strides) {
      if (step <= widest_ || step % widest_ != 0) continue;
      steps_.push_back(step);
      if (!std::ranges::all_of(boxes, [&](Box& box) { return locate(box) <= step; })) {
        steps_.pop_back();  // Some view runs from one line of that axis into the next.
      }
    }
    steps_.push_back(1);
    for (Box& box : boxes) {
      locate(box);
      box.sides.back().end += static_cast<std::int64_t>(box.view->item_size) - 1;
    }
  }

  std::size_t axes() const { return steps_.size(); }

  // The smallest box around all, packed.
  Part enclose(ByteSpan storage, const Boxes& boxes) const {
    std::vector<Interval> bounds = boxes.front().sides;
    for (const Box& box : boxes) {
      for (std::size_t axis = 0; axis < axes(); ++axis) {
        bounds[axis] = {std::min(bounds[axis].begin, box.sides[axis].begin),
                        std::max(bounds[axis].end, box.sides[axis].end)};
      }
    }
    bounds.back().begin -= bounds.back().begin % widest_;
    if (axes() > 1) bounds.back().end += (widest_ - (bounds.back().end % widest_)) % widest_;
    Part part{{storage.data(), 1, {}, steps_}, {}};
    for (std::size_t axis = 0; axis < axes(); ++axis) {
      part.source.data += bounds[axis].begin * steps_[axis];
      part.source.shape.push_back(bounds[axis].end - bounds[axis].begin);
    }
    const Dims packed = row_major_strides(part.source.shape, 1);
    for (const Box& box : boxes) {
      std::int64_t offset = 0;
      for (std::size_t axis = 0; axis < axes(); ++axis) {
        offset += (box.sides[axis].begin - bounds[axis].begin) * packed[axis];
      }
      Dims strides = box.view->strides;
      for (std::size_t dim = 0; dim < strides.size(); ++dim) {
        const std::size_t axis = box.axis_of_dim[dim];
        strides[dim] = strides[dim] / steps_[axis] * packed[axis];
      }
      part.members.push_back({box.index, static_cast<std::size_t>(offset), std::move(strides)});
    }
    return part;
  }

 private:
  // Sets the box's sides on the axes so far. Returns how far the rest of it reaches into a line.
  std::int64_t locate(Box& box) const {
    const View& view = *box.view;
    std::int64_t rest = box.offset;
    box.sides.clear();
    for (const std::int64_t step : steps_) {
      box.sides.push_back({rest / step, (rest / step) + 1});
      rest %= step;
    }
    box.axis_of_dim.clear();
    for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
      const std::int64_t stride = view.strides[dim];
      const auto step = std::ranges::find_if(steps_, [&](auto one) { return stride % one == 0; });
      box.axis_of_dim.push_back(static_cast<std::size_t>(step - steps_.begin()));
      if (step == steps_.end()) {
        rest += (view.shape[dim] - 1) * stride;
      } else {
        box.sides[box.axis_of_dim.back()].end += (view.shape[dim] - 1) * (stride / *step);
      }
    }
    return rest + static_cast<std::int64_t>(view.item_size);
  }

  Dims steps_;  // In bytes, falling.
  std::int64_t widest_ = 1;
};

void add_parts(ByteSpan storage, Boxes boxes, std::vector<Part>& parts) {
  const View& first = *boxes.front().view;
  const std::size_t index = boxes.front().index;
  if (boxes.size() == 1 && first.reach() > first.dense_size()) {
    return parts.push_back({first, {{index, 0, row_major_strides(first.shape, first.item_size)}}});
  }
  if (boxes.size() == 1 && first.reach() == first.dense_size()) {
    return parts.push_back({View::of({first.data, first.reach()}), {{index, 0, first.strides}}});
  }
  Part best;
  for (const bool flat : {true, false}) {
    const Grid grid(boxes, flat);
    for (std::size_t axis = 0; axis < grid.axes(); ++axis) {
      std::vector<Boxes> groups = split(boxes, axis);
      if (groups.size() == 1) continue;
      for (Boxes& group : groups) add_parts(storage, std::move(group), parts);
      return;
    }
    // The last line of the grid may be incomplete.
    Part part = grid.enclose(storage, boxes);
    const auto start = static_cast<std::size_t>(part.source.data - storage.data());
    const bool inside = start + part.source.reach() <= storage.size();
    if (flat || (inside && part.source.dense_size() < best.source.dense_size()))
      best = std::move(part);
  }
  parts.push_back(std::move(best));
}

}  // namespace

std::vector<Part> compact(ByteSpan storage, std::span<const View> views) {
  Boxes boxes;
  for (const View& view : views) {
    boxes.push_back({boxes.size(), &view, view.data - storage.data(), {}, {}});
  }
  std::vector<Part> parts;
  add_parts(storage, std::move(boxes), parts);
  return parts;
}

}  // namespace ringloader::engine
