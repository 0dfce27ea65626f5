// The parts of DataLoader that do not depend on the dataset's type.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <torch/data/dataloader_options.h>

#include "ringloader/loader.hpp"
#include "ringloader/torch/options.hpp"

namespace ringloader::detail {

struct DatasetTraits {
  bool has_position;  ///< Its batches depend on what has been read from it before.
  bool has_indices;   ///< A request is a list of indices.
  bool loads_singly;  ///< A batch is made by a call of get() for each.
};

/// Checks the options, and throws std::invalid_argument.
Loader::Options engine_options(const torch::data::FullDataLoaderOptions& options,
                               const Options& ours, DatasetTraits traits);

/// A visitor for walk() that pins each tensor of a batch and moves it to the device.
struct Placer {
  bool pin;
  std::optional<c10::Device> device;

  void operator()(at::Tensor& tensor) const;
  void operator()(const auto& /*other*/) const {}
  static std::size_t length(std::size_t count) { return count; }
};

/// Readies libtorch in a new worker, before any other call to it.
void enter_worker();
at::Tensor generator_state();
void set_generator_state(const at::Tensor& state);
void seed_torch(std::uint64_t seed);
/// A number that changes with each draw.
std::uint64_t generator_position();
void warn(const std::string& text);

/// Notices a sampler whose next() draws from libtorch's generator by turns with the loop. Its
/// indices then depend on how far ahead of the loop it runs.
struct SamplerDraws {
  /// Calls the sampler through `next`.
  bool watch(const auto& next) {
    const std::uint64_t before = generator_position();
    loop_has_drawn |= before != position;
    const bool result = next();
    position = generator_position();
    sampler_has_drawn |= position != before;
    return result;
  }
  bool are_mixed() const {
    return sampler_has_drawn && (loop_has_drawn || generator_position() != position);
  }

  bool sampler_has_drawn = false;
  bool loop_has_drawn = false;
  std::uint64_t position = 0;  ///< The generator's, after the sampler's last call.
};

/// Seeds libtorch for a while, and then leaves its generator as it was.
class SeedScope {
 public:
  explicit SeedScope(std::uint64_t seed) : state_(generator_state()) { seed_torch(seed); }
  SeedScope(const SeedScope&) = delete;
  ~SeedScope() { set_generator_state(state_); }

 private:
  at::Tensor state_;
};

}  // namespace ringloader::detail
