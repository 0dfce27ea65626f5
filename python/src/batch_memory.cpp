#include "batch_memory.hpp"

#include <algorithm>

#include "encode.hpp"
#include "ringloader/ipc/this_process.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

engine::Dims stacked_shape(std::size_t count, const engine::View& row) {
  engine::Dims shape(row.shape.size() + 1, static_cast<std::int64_t>(count));
  std::ranges::copy(row.shape, shape.begin() + 1);
  return shape;
}

py::object capsule_of(Stacked stacked) {
  auto owned = std::make_unique<Stacked>(std::move(stacked));
  py::object capsule = checked(PyCapsule_New(owned.get(), Stacked::kName, [](PyObject* self) {
    delete static_cast<Stacked*>(PyCapsule_GetPointer(self, Stacked::kName));
  }));
  std::ignore = owned.release();
  return capsule;
}

}  // namespace

BatchMemory::Block BatchMemory::allocate(std::uint32_t dtype, std::size_t count,
                                         const engine::View& row) const {
  Block block{nullptr, dtype, stacked_shape(count, row), {}};
  const std::size_t size = engine::times(count, row.dense_size());
  if (worker_ == nullptr) {
    block.tensor = TorchApi::get().empty(dtype, block.shape, block.data);
    ipc::prefault({block.data, size});
    return block;
  }
  engine::Storage memory = worker_->slot().claim(size);
  block.data = memory.data;
  engine::View view{block.data, row.item_size, block.shape,
                    engine::row_major_strides(block.shape, row.item_size)};
  block.tensor = capsule_of({std::move(memory), dtype, std::move(view)});
  return block;
}

bool BatchMemory::stacks_packed(const engine::View& row) const {
  return worker_ != nullptr || row.shape.size() < 3 ||
         row.strides == engine::row_major_strides(row.shape, row.item_size);
}

std::optional<BatchMemory::Block> BatchMemory::take_filled(std::uint32_t dtype,
                                                           const engine::View& row,
                                                           std::span<const std::byte* const> rows) {
  const auto found = std::ranges::find(filled_, rows.front(), &Block::data);
  const auto apart = [size = row.dense_size()](const std::byte* one, const std::byte* next) {
    return one + size != next;
  };
  if (found == filled_.end() || found->dtype != dtype ||
      found->shape != stacked_shape(rows.size(), row) ||
      std::ranges::adjacent_find(rows, apart) != rows.end()) {
    return std::nullopt;
  }
  Block block = std::move(*found);
  filled_.erase(found);
  return block;
}

}  // namespace ringloader::python
