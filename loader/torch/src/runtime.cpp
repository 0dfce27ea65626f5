#include "ringloader/torch/runtime.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <memory>
#include <mutex>

#include "row_loan.hpp"

namespace ringloader::detail {
namespace {

// From a copy of the generator, so that the sampler draws what it would under libtorch's loader.
std::uint64_t peek_at_generator() {
  at::Generator original = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(original.mutex());
  return original.clone().get<at::CPUGeneratorImpl>()->random64();
}

engine::Pinner::Options pinning_for(c10::Device device) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  if (!device.has_index()) device.set_index(at::accelerator::getDeviceIndex());
  const auto allocate = [device](const std::vector<std::size_t>& sizes, bool /*on_pin_thread*/) {
    const c10::DeviceGuard guard(device);  // Or the pin thread would open device 0.
    std::vector<engine::Storage> storages;
    for (const std::size_t size : sizes) {
      const auto tensor = std::make_shared<at::Tensor>(at::empty(
          {static_cast<std::int64_t>(size)}, at::TensorOptions(at::kByte).pinned_memory(true)));
      storages.push_back({static_cast<std::byte*>(tensor->data_ptr()), size, tensor});
    }
    return storages;
  };
  return {allocate, device.index()};
}

void check(std::size_t workers, const Options& ours, DatasetTraits traits) {
  if (ours.prefetch_next_epoch() && workers == 0) {
    throw std::invalid_argument("prefetch_next_epoch needs at least one worker");
  }
  if (ours.max_bad_samples() > 0 && !traits.has_indices) {
    throw std::invalid_argument("max_bad_samples needs a dataset that is read by index");
  }
  if (!traits.has_position) return;
  if (ours.seed_per_batch() || ours.max_worker_restarts() > 0 || ours.prefetch_next_epoch()) {
    throw std::invalid_argument(
        "seed_per_batch, max_worker_restarts and prefetch_next_epoch need a dataset that is read "
        "by index: a batch of a stateful or stream dataset depends on all that its worker has read "
        "before");
  }
  if (workers > 1 && !ours.sharded()) {
    throw std::invalid_argument(
        "each worker process has its own copy of a stateful or stream dataset, so every "
        "batch would come " +
        std::to_string(workers) +
        " times. Have the dataset yield only the share of ringloader::worker_info() and pass "
        "ringloader::Options().sharded(true), or use one worker");
  }
}

}  // namespace

Loader::Options engine_options(const torch::data::FullDataLoaderOptions& options,
                               const Options& ours, DatasetTraits traits) {
  check(options.workers, ours, traits);
  // libtorch's threads draw in no fixed order, so workers are free to draw in one that can resume.
  const bool is_seeded = ours.seed_per_batch() || (options.workers > 0 && !traits.has_position);
  Loader::Options settings{.workers = options.workers,
                           .max_jobs = options.max_jobs,
                           .in_order = options.enforce_ordering,
                           .timeout = options.timeout,
                           .start_method = ours.start_method(),
                           .seed = ours.seed().value_or(peek_at_generator()),
                           .seed_per_batch = is_seeded,
                           .in_turn = !ours.seed_per_batch(),
                           .max_worker_restarts = ours.max_worker_restarts(),
                           .max_bad_samples = ours.max_bad_samples(),
                           .warn = warn,
                           .is_stream = traits.has_position,
                           .times_samples = traits.loads_singly};
  const std::optional<c10::Device>& device = ours.device();
  const bool to_cuda = device && device->is_cuda();
  if (to_cuda || (ours.pin_memory() && at::hasCUDA())) {
    settings.pinning = pinning_for(to_cuda ? *device : c10::Device(at::kCUDA));
  } else if (ours.pin_memory()) {
    TORCH_WARN("pin_memory is set, but there is no CUDA device, so nothing is pinned");
  }
  return settings;
}

void Placer::operator()(at::Tensor& tensor) const {
  if (!tensor.defined()) return;
  if (pin && tensor.is_cpu() && tensor.is_non_overlapping_and_dense()) tensor = tensor.pin_memory();
  if (device) tensor = tensor.to(*device, /*non_blocking=*/device->is_cuda());
}

void enter_worker() {
  // A thread that drew a number at the fork has left this locked, and is not here to unlock it.
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  std::construct_at(&generator.mutex());
  at::set_num_threads(1);
  row_loan::install_allocator();
}

at::Tensor generator_state() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_generator_state(const at::Tensor& state) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

void seed_torch(std::uint64_t seed) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

std::uint64_t generator_position() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  const at::mt19937_data_pod state = generator.get<at::CPUGeneratorImpl>()->engine().data();
  return (std::uint64_t{state.state_[0]} << 32) | state.next_;
}

void warn(const std::string& text) {
  TORCH_WARN(text);
}

}  // namespace ringloader::detail
