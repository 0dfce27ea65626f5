#include "ringloader/image/transform.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <utility>

#include "blend.hpp"
#include "plan.hpp"
#include "planes.hpp"

namespace ringloader::image {
namespace {

// The first outputs that are copies of neighbouring inputs.
Interval first_run(const std::vector<int>& index) {
  const auto follows = [](int left, int right) {
    return left != Picks::kFill && right == left + 1;
  };
  const auto begin = std::adjacent_find(index.begin(), index.end(), follows);
  const auto last = std::adjacent_find(begin, index.end(), std::not_fn(follows));
  const auto end = last == index.end() ? last : last + 1;
  return {static_cast<int>(begin - index.begin()), static_cast<int>(end - begin)};
}

// Asks for the first of the rows to be brought into the cache, and takes it off them.
void prefetch_row(Pixels& rows) {
  if (rows.shape.height == 0) return;
#ifdef __GNUC__
  const std::ptrdiff_t size = std::ptrdiff_t{rows.shape.width} * rows.pixel_bytes;
  for (std::ptrdiff_t at = 0; at < size; at += 64) __builtin_prefetch(rows.data + at, 0, 2);
#endif
  if (--rows.shape.height > 0) rows.data += rows.row_bytes;
}

// Holds the image as it goes through a plan's operations.
class Runner {
 public:
  // A horizontal pass at the start takes the source a strip at a time, so that a large photograph
  // is never in memory whole.
  Runner(int channels, const Plan& plan) : operations_(plan.operations) {
    const auto [left, top, width, height] = plan.source;
    if (!operations_.empty()) first_pass_ = std::get_if<HorizontalPass>(&operations_.front());
    if (first_pass_ == nullptr) {
      strip_ = image_ = workspace_.next({channels, height, width});
    } else {
      operations_ = operations_.subspan(1);
      strip_ = workspace_.next({channels, std::min(kStrip, height), width});
      image_ = workspace_.next({channels, height, first_pass_->weights.taps().outputs});
    }
  }

  /// Takes the next rows of the source.
  void read(const Pixels& rows) {
    constexpr int kRowsAhead = 4;
    const auto [channels, height, width] = rows.shape;
    for (int y = 0; y < height; ++y) {
      const Byte* row = rows.data + y * rows.row_bytes;
      if (channels == 1) {
        std::memcpy(strip_.row(0, rows_in_strip_), row, width);
      } else {
        kernels_.split(row, rows.pixel_bytes, kRowsAhead * rows.row_bytes,
                       strip_.rgb(rows_in_strip_), width);
      }
      ++rows_in_strip_;
      if (first_pass_ != nullptr &&
          rows_in_strip_ == std::min(kStrip, image_.shape.height - strip_top_)) {
        Pixels next_rows = rows;
        next_rows.shape.height = std::min(kStrip, height - 1 - y);
        if (y + 1 < height) next_rows.data = row + rows.row_bytes;
        resize_strip(*first_pass_, strip_, 0, strip_top_, next_rows);
        strip_top_ += std::exchange(rows_in_strip_, 0);
      }
    }
  }

  void finish(const Target& target) {
    for (const Operation& operation : operations_) std::visit(*this, operation);
    write_target(kernels_, image_, target);
  }

  void operator()(const Pick& pick) {
    const int width = static_cast<int>(pick.columns.index.size());
    const Planes in = replace(static_cast<int>(pick.rows.index.size()), width);
    const int* columns = pick.columns.index.data();
    const Interval run = first_run(pick.columns.index);
    for_each_row([&](int channel, int y) {
      Byte* out = image_.row(channel, y);
      const Byte fill = pick.fill[channel];
      if (pick.rows.index[y] == Picks::kFill) return void(std::memset(out, fill, width));
      const Byte* row = in.row(channel, pick.rows.index[y]);
      const auto pick_each = [=](int begin, int end) {
        for (int x = begin; x < end; ++x)
          out[x] = columns[x] == Picks::kFill ? fill : row[columns[x]];
      };
      pick_each(0, run.first);
      if (run.size > 0) std::memcpy(out + run.first, row + columns[run.first], run.size);
      pick_each(run.first + run.size, width);
    });
  }

  void operator()(const HorizontalPass& pass) {
    const Planes in = replace(image_.shape.height, pass.weights.taps().outputs);
    for (int y = 0; y < in.shape.height; y += kStrip) resize_strip(pass, in, y, y, {});
  }

  void operator()(const VerticalPass& pass) {
    const Taps taps = pass.weights.taps();
    const Planes in = replace(taps.outputs, image_.shape.width);
    for (int channel = 0; channel < in.shape.channels; ++channel) {
      kernels_.resize_vertically({in.row(channel, 0), in.row_stride},
                                 {image_.row(channel, 0), image_.row_stride}, in.shape.width, taps);
    }
  }

  void operator()(Keep keep) {
    image_.data = image_.row(0, keep.region.top) + keep.region.left;
    image_.shape = {image_.shape.channels, keep.region.height, keep.region.width};
  }

  void operator()(FlipLeftRight /*step*/) {
    const Planes in = replace(image_.shape.height, image_.shape.width);
    for_each_row([&](int channel, int y) {
      kernels_.reverse(in.row(channel, y), image_.row(channel, y), in.shape.width);
    });
  }

  void operator()(FlipTopBottom /*step*/) {
    image_.data = image_.row(0, image_.shape.height - 1);
    image_.row_stride = -image_.row_stride;
  }

  void operator()(Brightness step) { blend_with(0, step.factor); }

  void operator()(Contrast step) {
    const auto [channels, height, width] = image_.shape;
    std::uint64_t sum = 0;
    for (int y = 0; y < height; ++y) sum += kernels_.sum(grey_row(y), width);
    const std::uint64_t count = static_cast<std::uint64_t>(height) * width;
    blend_with(static_cast<Byte>((2 * sum + count) / (2 * count)), step.factor);
  }

  void operator()(Saturation step) {
    if (image_.shape.channels == 1) return;
    const Blend blend(kernels_, step.factor);
    for (int y = 0; y < image_.shape.height; ++y) {
      const Byte* grey = grey_row(y);
      for (int channel = 0; channel < 3; ++channel) {
        blend(image_.row(channel, y), grey, image_.shape.width);
      }
    }
  }

  void operator()(Hue step) {
    if (image_.shape.channels == 1) return;
    for (int y = 0; y < image_.shape.height; ++y) {
      kernels_.shift_hue(image_.rgb(y), step.shift, image_.shape.width);
    }
  }

  void operator()(Grayscale step) {
    const Planes out = workspace_.next({step.channels, image_.shape.height, image_.shape.width});
    for (int y = 0; y < out.shape.height; ++y) {
      const Byte* grey = grey_row(y);
      for (int channel = 0; channel < step.channels; ++channel) {
        std::memcpy(out.row(channel, y), grey, out.shape.width);
      }
    }
    image_ = out;
  }

 private:
  // A horizontal pass walks down the columns, so it gets as many rows as stay in the nearest cache.
  static constexpr int kStrip = 32;

  // It works a few columns at a time, and meanwhile the source's next rows come from memory.
  void resize_strip(const HorizontalPass& pass, const Planes& in, int in_top, int top,
                    Pixels next_rows) const {
    constexpr int kColumns = 16;
    const Taps all = pass.weights.taps();
    const int height = std::min(kStrip, image_.shape.height - top);
    for (int channel = 0; channel < in.shape.channels; ++channel) {
      for (int x = 0, count = 0; x < all.outputs; x += count) {
        count = std::min(next_rows.shape.height > 0 ? kColumns : all.outputs, all.outputs - x);
        prefetch_row(next_rows);
        const Taps taps{count,         all.most,        all.stride,   all.first + x,
                        all.count + x, all.weights + x, all.high + x, all.low + x};
        kernels_.resize_horizontally({in.row(channel, in_top), in.row_stride},
                                     {image_.row(channel, top) + x, image_.row_stride}, height,
                                     taps);
      }
    }
  }

  // Gives the image new planes to fill, and returns its old ones.
  Planes replace(int height, int width) {
    return std::exchange(image_, workspace_.next({image_.shape.channels, height, width}));
  }

  template <typename Work>
  void for_each_row(const Work& work) const {
    for (int channel = 0; channel < image_.shape.channels; ++channel) {
      for (int y = 0; y < image_.shape.height; ++y) work(channel, y);
    }
  }

  const Byte* grey_row(int y) {
    if (image_.shape.channels == 1) return image_.row(0, y);
    Byte* grey = workspace_.spare_row(image_.shape.width);
    kernels_.to_grey(image_.rgb(y), grey, image_.shape.width);
    return grey;
  }

  void blend_with(Byte grey, float factor) {
    const int width = image_.shape.width;
    Byte* base = workspace_.spare_row(width);
    std::memset(base, grey, width);
    const Blend blend(kernels_, factor);
    for_each_row([&](int channel, int y) { blend(image_.row(channel, y), base, width); });
  }

  const Kernels& kernels_ = current_kernels();
  Workspace workspace_;
  Planes image_;
  std::span<const Operation> operations_;

  const HorizontalPass* first_pass_ = nullptr;
  Planes strip_;  // Where the source's rows go. Without a first pass, it is the image.
  int strip_top_ = 0;
  int rows_in_strip_ = 0;
};

}  // namespace

void transform(const Pixels& source, std::span<const Step> steps, const Target& target) {
  target.check(shape_after(source.shape, steps));
  const int channels = source.shape.channels;
  if (source.pixel_bytes != channels && (channels != 3 || source.pixel_bytes != 4)) {
    throw std::invalid_argument("a grey pixel must have 1 byte, and a coloured one 3 or 4");
  }
  const Plan plan = make_plan(source.shape, steps);
  const auto [left, top, width, height] = plan.source;
  Runner runner(channels, plan);
  runner.read({source.data + top * source.row_bytes + std::ptrdiff_t{left} * source.pixel_bytes,
               {channels, height, width},
               source.pixel_bytes,
               source.row_bytes});
  runner.finish(target);
}

bool transform(Jpeg& source, std::span<const Step> steps, const Target& target) {
  target.check(shape_after(source.shape(), steps));
  const Plan plan = make_plan(source.shape(), steps);
  Runner runner(source.shape().channels, plan);
  if (!source.decode(plan.source, [&](const Pixels& rows) { runner.read(rows); })) return false;
  runner.finish(target);
  return true;
}

}  // namespace ringloader::image
