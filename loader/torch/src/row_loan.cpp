#include "row_loan.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <array>
#include <atomic>
#include <thread>

#include "ringloader/ipc/fork.hpp"

namespace ringloader::detail::row_loan {
namespace {

// Any thread of the dataset's may allocate and free. Only the worker's own is lent a row.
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
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(row.data()) % c10::gAlignment == 0;
    if (!is_workers_thread() || !lends_ || !is_aligned) return false;
    row_.store(row.data(), std::memory_order_release);
    offered_size_.store(row.size(), std::memory_order_relaxed);
    return true;
  }

  bool withdraw(const at::Tensor& batch, at::Tensor example) {
    if (!lends_) return false;
    offered_size_.store(0, std::memory_order_relaxed);
    example.reset();  // Only now, or another tensor could get the row and write over the example.
    lends_ = !row_is_taken_;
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
  // A child that the dataset forks would share the row with the worker.
  bool is_workers_thread() const {
    return std::this_thread::get_id() == thread_ && !origin_.inherited();
  }

  void* borrow(std::size_t size) {
    if (size == offered_size_ && is_workers_thread() && !row_is_taken_.exchange(true)) return row_;
    return size <= label_.size() && !label_is_taken_.exchange(true) ? label_.data() : nullptr;
  }

  static void deallocate(void* data) {
    LendingAllocator& self = instance();
    if (data == self.label_.data()) {
      self.label_is_taken_.store(false, std::memory_order_release);
    } else if (data != nullptr && data == self.row_) {
      self.row_is_taken_.store(false, std::memory_order_release);
    } else {
      self.plain_->raw_deallocate(data);
    }
  }

  c10::Allocator* const plain_ = c10::GetDefaultCPUAllocator();
  const std::thread::id thread_ = std::this_thread::get_id();
  const ipc::Origin origin_;
  bool lends_ = false;
  std::atomic<void*> row_{nullptr};
  std::atomic<std::size_t> offered_size_{0};
  std::atomic<bool> row_is_taken_{false};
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

bool withdraw(const at::Tensor& batch, at::Tensor example) {
  return LendingAllocator::instance().withdraw(batch, std::move(example));
}

}  // namespace ringloader::detail::row_loan
