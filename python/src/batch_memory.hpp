#pragma once

#include <optional>
#include <vector>

#include "python.hpp"
#include "ringloader/workers/child/worker_loop.hpp"

namespace ringloader::python {

/// Where collated tensors are made: in a worker's slot or, in the loop's own process, by torch's
/// allocator, so that they are ordinary tensors in every way.
class BatchMemory {
 public:
  /// A packed tensor that has yet to be filled.
  struct Block {
    std::byte* data;
    std::uint32_t dtype;
    engine::Dims shape;
    py::object tensor;  ///< In a worker, a Stacked.
  };

  /// `worker` is null in the loop's own process.
  explicit BatchMemory(engine::WorkerLoop* worker) : worker_(worker) {}

  engine::WorkerLoop* worker() const { return worker_; }
  /// The worker's timer or else, if there is one, that of the loop's own process.
  engine::StageTimer* timer() const {
    return worker_ != nullptr ? &worker_->timer() : timer_.get();
  }
  void time_with(std::shared_ptr<engine::StageTimer> timer) { timer_ = std::move(timer); }

  /// For `count` rows of the shape of `row`.
  Block allocate(std::uint32_t dtype, std::size_t count, const engine::View& row) const;
  /// Whether torch.stack() gives a packed tensor where the first row is like this one. Outside a
  /// worker it passes a channels-last layout on.
  bool stacks_packed(const engine::View& row) const;

  /// Notes a block whose rows fetch() has filled, until forget_filled().
  void note_filled(Block block) { filled_.push_back(std::move(block)); }
  /// That block, once, if it consists of exactly these rows.
  std::optional<Block> take_filled(std::uint32_t dtype, const engine::View& row,
                                   std::span<const std::byte* const> rows);
  void forget_filled() { filled_.clear(); }

 private:
  engine::WorkerLoop* worker_;
  std::shared_ptr<engine::StageTimer> timer_;
  std::vector<Block> filled_;
};

}  // namespace ringloader::python
