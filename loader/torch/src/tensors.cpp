#include "ringloader/torch/tensors.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <c10/util/accumulate.h>

#include "row_loan.hpp"

namespace ringloader::detail {
namespace {

constexpr std::uint32_t kRequiresGrad = 1;
// A larger batch does not stay in the processor's cache, and is best written around it, by a copy.
constexpr std::size_t kMostBytesInPlace = std::size_t{8} << 20;

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized();
}

// The deleter holds the memory, and so the lease, for as long as the tensor's storage lives.
template <typename Memory>
at::Tensor bytes_on(std::byte* data, std::size_t size, Memory memory) {
  if (size == 0) return at::empty({0}, at::kByte);
  return at::from_blob(
      data, {static_cast<std::int64_t>(size)}, [memory = std::move(memory)](void*) {},
      at::TensorOptions(at::kByte), at::Device(at::kCPU));
}

}  // namespace

void Leaf<at::Tensor>::write(Writer& writer, const at::Tensor& tensor) {
  if (!tensor.defined()) return writer.encoder().tag(engine::Tag::kNone);
  if (!is_plain(tensor)) {
    throw std::invalid_argument("a worker can only send dense CPU tensors, and this one is a " +
                                tensor.toString());
  }
  const at::Tensor& values = writer.hold(tensor.resolve_conj().resolve_neg());
  engine::View view{static_cast<const std::byte*>(values.const_data_ptr()), values.itemsize(),
                    values.sizes().vec(), values.strides().vec()};
  for (std::int64_t& stride : view.strides) stride *= values.element_size();
  const c10::Storage& storage = values.storage();
  writer.encoder().tensor({static_cast<std::uint32_t>(values.scalar_type()),
                           values.requires_grad() ? kRequiresGrad : 0},
                          std::move(view),
                          {storage.unsafeGetStorageImpl(),
                           {static_cast<const std::byte*>(storage.data()), storage.nbytes()}});
}

at::Tensor Leaf<at::Tensor>::read(engine::Decoder& decoder) {
  const engine::Tag tag = decoder.tag();
  if (tag == engine::Tag::kNone) return {};
  if (tag != engine::Tag::kTensor) throw engine::CorruptBatch("a tensor is missing");
  engine::Layout layout = decoder.layout();
  const auto [dtype, flags] = layout.header.element;
  if (dtype >= static_cast<std::uint32_t>(at::ScalarType::Undefined) ||
      c10::elementSize(static_cast<at::ScalarType>(dtype)) != layout.view.item_size) {
    throw engine::CorruptBatch("a tensor has an unknown dtype");
  }
  const engine::Storage& memory = decoder.storage(layout);
  // A copy to the device finds its allocator through the storage, so a staged one stays torch's.
  const at::Tensor bytes = memory.staged ? *static_cast<const at::Tensor*>(memory.owner.get())
                                         : bytes_on(memory.data, memory.size, memory.owner);
  const auto item_size = static_cast<std::int64_t>(layout.view.item_size);
  for (std::int64_t& stride : layout.view.strides) stride /= item_size;
  at::Tensor tensor = at::empty({0}, static_cast<at::ScalarType>(dtype));
  tensor.set_(bytes.storage(), static_cast<std::int64_t>(layout.header.offset) / item_size,
              layout.view.shape, layout.view.strides);
  return tensor.set_requires_grad((flags & kRequiresGrad) != 0);
}

bool Stacker::make_room(at::IntArrayRef shape, at::ScalarType dtype) {
  if (!others_.empty()) return false;
  if (filled_ > 0) return batch_.scalar_type() == dtype && batch_.sizes().slice(1) == shape;
  std::vector<std::int64_t> sizes = shape.vec();
  sizes.insert(sizes.begin(), static_cast<std::int64_t>(most_rows_));
  if (!batch_.defined() || batch_.scalar_type() != dtype || batch_.sizes() != sizes) {
    allocate(sizes, dtype);
  }
  return true;
}

void Stacker::allocate(at::IntArrayRef sizes, at::ScalarType dtype) {
  const std::size_t size = c10::multiply_integers(sizes) * c10::elementSize(dtype);
  if (writer_ == nullptr || size < engine::kLeastLeased) {
    batch_ = at::empty(sizes, dtype);
  } else {
    const Buffer memory = writer_->claim(size);
    batch_ = at::from_blob(memory.data(), sizes, [memory](void*) {}, at::TensorOptions(dtype));
  }
  rows_ = static_cast<std::byte*>(batch_.data_ptr());
  row_size_ = size / most_rows_;
}

Stacker::~Stacker() {
  if (is_lending_) std::ignore = row_loan::withdraw(batch_);
}

void Stacker::lend_next_row() {
  end_loan();  // The last example may have thrown.
  is_lending_ = writer_ != nullptr && filled_ > 0 && others_.empty() &&
                most_rows_ * row_size_ < kMostBytesInPlace &&
                row_loan::offer({next_place(), row_size_});
}

// If the dataset has kept a tensor in the row, the batch moves out of its way.
void Stacker::end_loan(at::Tensor example) {
  if (is_lending_ && !row_loan::withdraw(batch_, std::move(example))) {
    const at::Tensor old = batch_;
    allocate(old.sizes(), old.scalar_type());
    std::memcpy(rows_, old.const_data_ptr(), old.nbytes());
  }
  is_lending_ = false;
}

at::Tensor Stacker::next_row(at::IntArrayRef shape, at::ScalarType dtype) {
  if (!make_room(shape, dtype)) return at::empty(shape, dtype);
  return batch_.select(0, static_cast<std::int64_t>(filled_));
}

void Stacker::add(at::Tensor row) {
  const bool is_its_bytes = row.defined() && is_plain(row) && row.is_contiguous() &&
                            !row.requires_grad() && !row.is_conj() && !row.is_neg() &&
                            row.numel() > 0;
  if (!is_its_bytes || !make_room(row.sizes(), row.scalar_type())) {
    others_.push_back(std::move(row));
    return;
  }
  const auto* source = static_cast<const std::byte*>(row.const_data_ptr());
  if (source == next_place()) {
    end_loan(std::move(row));
  } else {
    end_loan();
    engine::copy_row(next_place(), source, row_size_, most_rows_ * row_size_);
  }
  ++filled_;
}

at::Tensor Stacker::finish() {
  if (filled_ == 0) return at::stack(others_);
  if (filled_ == most_rows_) return batch_;
  std::vector<at::Tensor> rows = batch_.unbind();
  rows.resize(filled_);
  rows.insert(rows.end(), others_.begin(), others_.end());
  return at::stack(rows);
}

void ValueReader::operator()(at::Tensor& tensor) {
  values.put(tensor.defined() ? tensor.scalar_type() : at::ScalarType::Undefined);
  if (!tensor.defined()) return;
  const at::Tensor packed = tensor.contiguous();
  values.put_counted<std::int64_t>(packed.sizes());
  values.put_all(
      std::span(static_cast<const std::byte*>(packed.const_data_ptr()), packed.nbytes()));
}

}  // namespace ringloader::detail
