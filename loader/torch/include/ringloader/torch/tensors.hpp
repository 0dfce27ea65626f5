// Tensors and Examples cross between processes as they are.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/data/example.h>

#include <vector>

#include "ringloader/transfer.hpp"

namespace ringloader {

template <typename Data, typename Target>
struct Fields<torch::data::Example<Data, Target>> {
  static auto of(torch::data::Example<Data, Target>& example) {
    if constexpr (std::is_void_v<Target>) {
      return std::tie(example.data);
    } else {
      return std::tie(example.data, example.target);
    }
  }
};

namespace detail {

template <>
struct Leaf<at::Tensor> {
  static void write(Writer& writer, const at::Tensor& tensor);
  /// The tensor owns its lease.
  static at::Tensor read(engine::Decoder& decoder);
};

/// torch::stack(), a row at a time. Each row is copied while the processor's cache still has it,
/// and the next one can then have its memory.
class Stacker {
 public:
  /// The batch lies in the writer's slot. With no writer, it is an ordinary tensor.
  Stacker(Writer* writer, std::size_t most_rows) : writer_(writer), most_rows_(most_rows) {}
  Stacker(const Stacker&) = delete;
  ~Stacker();

  /// In a worker, a tensor that is made before the next add() may get the next row's memory.
  void lend_next_row();
  /// A tensor to fill and then add(). If it can be, it is the batch's next row.
  at::Tensor next_row(at::IntArrayRef shape, at::ScalarType dtype);
  void add(at::Tensor row);
  at::Tensor finish();

 private:
  bool make_room(at::IntArrayRef shape, at::ScalarType dtype);
  void allocate(at::IntArrayRef sizes, at::ScalarType dtype);
  void end_loan(at::Tensor example = {});
  std::byte* next_place() const { return rows_ + (filled_ * row_size_); }

  Writer* writer_;
  std::size_t most_rows_;
  at::Tensor batch_;
  std::byte* rows_ = nullptr;
  std::size_t row_size_ = 0;
  std::size_t filled_ = 0;
  bool is_lending_ = false;
  std::vector<at::Tensor> others_;  // From the first row that needs more than a copy of its bytes.
};

/// A visitor for walk() that collects values, however they lie in memory.
struct ValueReader {
  engine::ByteWriter values;

  void operator()(at::Tensor& tensor);
  void operator()(const auto& leaf) {
    Writer writer;
    writer.write(leaf);
    values.put_counted<std::byte>(engine::flatten(writer.encoder().finish()));
  }
  std::size_t length(std::size_t count) {
    values.put(count);
    return count;
  }
};

}  // namespace detail
}  // namespace ringloader
