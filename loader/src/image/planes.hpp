#pragma once

#include <memory>

#include "kernels.hpp"
#include "ringloader/image/pixels.hpp"
#include "ringloader/image/target.hpp"

namespace ringloader::image {

/// An image between two operations, with each channel by itself. Its rows have the kernels' slack.
struct Planes {
  Byte* data = nullptr;
  Shape shape;
  std::ptrdiff_t row_stride = 0;  ///< It is negative after a flip.
  std::ptrdiff_t plane_stride = 0;

  Byte* row(int channel, int y) const { return data + channel * plane_stride + y * row_stride; }
  Rgb rgb(int y) const { return {row(0, y), row(1, y), row(2, y)}; }
};

/// The memory for one transform. The next one gets it again, and so touches no new pages.
class Workspace {
 public:
  Workspace();
  Workspace(const Workspace&) = delete;
  ~Workspace();

  /// The planes from the call before stay valid, and older ones do not.
  Planes next(Shape shape);
  /// A row with slack, apart from all planes.
  Byte* spare_row(int width);

  struct Buffers;

 private:
  std::unique_ptr<Buffers> buffers_;
  int turn_ = 0;
};

void write_target(const Kernels& kernels, const Planes& planes, const Target& target);

}  // namespace ringloader::image
