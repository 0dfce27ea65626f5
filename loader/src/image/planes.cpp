#include "planes.hpp"

#include <atomic>

namespace ringloader::image {
namespace {

std::size_t with_slack(int width) {
  return (static_cast<std::size_t>(width) + kRowSlack - 1) / kRowSlack * kRowSlack + kRowSlack;
}

// One large photograph must not leave a process large for good.
constexpr std::size_t kMostKeptBytes = std::size_t{4} << 20;

// The buffers of transforms that have ended. There is no lock, which a fork could leave held.
constinit std::atomic<Workspace::Buffers*> idle_buffers[8]{};

}  // namespace

struct Workspace::Buffers {
  class Buffer {
   public:
    // The contents are lost when it grows.
    Byte* at_least(std::size_t size) {
      if (size > size_) {
        size_ = 0;
        blocks_.reset();
        blocks_.reset(new Block[size / sizeof(Block) + 1]);
        size_ = size;
      }
      return reinterpret_cast<Byte*>(blocks_.get());
    }

    std::size_t size() const { return size_; }

   private:
    struct alignas(kRowSlack) Block {
      Byte bytes[kRowSlack];
    };

    std::unique_ptr<Block[]> blocks_;
    std::size_t size_ = 0;
  };

  Buffer planes[2];
  Buffer row;
};

Workspace::Workspace() {
  for (auto& idle : idle_buffers) {
    buffers_.reset(idle.exchange(nullptr));
    if (buffers_) return;
  }
  buffers_ = std::make_unique<Buffers>();
}

Workspace::~Workspace() {
  if (buffers_->planes[0].size() + buffers_->planes[1].size() > kMostKeptBytes) return;
  for (auto& idle : idle_buffers) {
    buffers_.reset(idle.exchange(buffers_.release()));
    if (!buffers_) return;
  }
}

Planes Workspace::next(Shape shape) {
  const std::size_t row = with_slack(shape.width), plane = row * shape.height;
  turn_ = 1 - turn_;
  // The further row is for the taps that a horizontal pass reads beyond the slack.
  return {buffers_->planes[turn_].at_least(plane * shape.channels + row), shape,
          static_cast<std::ptrdiff_t>(row), static_cast<std::ptrdiff_t>(plane)};
}

Byte* Workspace::spare_row(int width) {
  return buffers_->row.at_least(with_slack(width));
}

}  // namespace ringloader::image
