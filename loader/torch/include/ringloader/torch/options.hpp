#pragma once

#include <c10/core/Device.h>
#include <torch/arg.h>

#include <optional>

#include "ringloader/loader.hpp"

namespace ringloader {

/// What ringloader adds to torch::data::DataLoaderOptions.
struct Options {
  /// Pin batches, if there is a CUDA device.
  TORCH_ARG(bool, pin_memory) = false;
  /// Yield batches on this device. For CUDA they are pinned, and copied on the current stream.
  TORCH_ARG(std::optional<c10::Device>, device);
  TORCH_ARG(StartMethod, start_method) = StartMethod::kDefault;
  /// What the workers' seeds derive from. By default, the state of libtorch's generator, which is
  /// not advanced: two loaders made with no draw in between get the same seeds.
  TORCH_ARG(std::optional<std::uint64_t>, seed);
  /// Seed libtorch for each batch even with no workers, and give each batch to any free worker.
  TORCH_ARG(bool, seed_per_batch) = false;
  /// In each epoch, replace up to this many dead workers and redo their batches.
  TORCH_ARG(std::size_t, max_worker_restarts) = 0;
  /// In each epoch, leave up to this many samples that throw out of their batches.
  TORCH_ARG(std::size_t, max_bad_samples) = 0;
  /// Load the next epoch's first batches while this one ends. The sampler then shuffles by the
  /// loader's seed, so its order is not the one that it has under libtorch's loader.
  TORCH_ARG(bool, prefetch_next_epoch) = false;
  /// A stateful or stream dataset reads worker_info(), and yields only that worker's share.
  TORCH_ARG(bool, sharded) = false;
};

}  // namespace ringloader
