#include "row_loan.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <array>
#include <atomic>

namespace ringloader::detail::row_loan {
namespace {

// Any thread of the dataset's may allocate and free. Only the worker's own offers and withdraws.
class LendingAllocator : public c10::Allocator {
 public:
  // It is never destroyed, since tensors refer to their allocator.
  static LendingAllocator& instance() {
    static auto* const allocator = new LendingAllocator;
    return *allocator;
  }

  void install() {
    if (c10::GetCPUAllocator() != plain_) return;
    c10::SetCPUAllocator(this);
    lends_ = true;
  }

  bool offer(std::span<std::byte> row) {
    if (!lends_ || reinterpret_cast<std::uintptr_t>(row.data()) % c10::gAlignment != 0)
      return false;
    row_.store(row.data(), std::memory_order_release);
    row_size_ = row.size();
    offered_size_.store(row.size(), std::memory_order_release);
    return true;
  }

  bool withdraw(const at::Tensor& batch) {
    if (!lends_) return false;
    lends_ = offered_size_.exchange(0) != 0;
    if (lends_) {
      row_.store(nullptr, std::memory_order_release);
    } else {
      kept_ = batch;
    }
    return lends_;
  }

  c10::DataPtr allocate(std::size_t size) override {
    void* data = size > 0 ? borrow(size) : nullptr;
    if (data == nullptr) data = plain_->raw_allocate(size);
    return {data, data, &deallocate, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }

  void copy_data(void* target, const void* source, std::size_t size) const override {
    default_copy_data(target, source, size);
  }

 private:
  void* borrow(std::size_t size) {
    std::size_t offered = offered_size_;
    if (size == offered && offered_size_.compare_exchange_strong(offered, 0)) return row_;
    return size <= label_.size() && !label_is_taken_.exchange(true) ? label_.data() : nullptr;
  }

  static void deallocate(void* data) {
    LendingAllocator& self = instance();
    if (data == self.label_.data()) {
      self.label_is_taken_.store(false, std::memory_order_release);
    } else if (data != nullptr && data == self.row_) {
      self.offered_size_.store(self.row_size_, std::memory_order_release);
    } else {
      self.plain_->raw_deallocate(data);
    }
  }

  c10::Allocator* const plain_ = c10::GetDefaultCPUAllocator();
  bool lends_ = false;
  std::atomic<void*> row_{nullptr};
  std::size_t row_size_ = 0;
  std::atomic<std::size_t> offered_size_{0};  // It is 0 while a tensor has the row.
  at::Tensor kept_;
  // For an example's label. An aligned block is slow to get from malloc(), and slows its others.
  alignas(c10::gAlignment) std::array<std::byte, c10::gAlignment> label_{};
  std::atomic<bool> label_is_taken_{false};
};

}  // namespace

void install_allocator() {
  LendingAllocator::instance().install();
}

bool offer(std::span<std::byte> row) {
  return LendingAllocator::instance().offer(row);
}

bool withdraw(const at::Tensor& batch) {
  return LendingAllocator::instance().withdraw(batch);
}

}  // namespace ringloader::detail::row_loan
