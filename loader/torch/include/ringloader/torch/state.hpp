// A loader's state in a libtorch archive. This is a stored format, in version 1. The archive's key
// "ringloader" holds these, as integers unless something else is said:
//
//   format                     1
//   batch_size, drop_last, dataset_size, sampler_kind     the Shape, which has to be the loader's
//   sampler_size               more of it, for libtorch's samplers; a state may lack it
//   rank, num_replicas, allow_duplicates      more, for distributed ones; it may lack the last
//   seed, seed_per_batch, epochs, in_epoch, requests, checksum       the LoaderPosition
//   pending_numbers, pending   lists: of integers, and of byte tensors as engine::flatten() gives
//   shuffles_by_seed           whether the sampler's reset() draws by the loader's seed
//   generator, epoch_generator tensors: libtorch's generator now, and before the last reset()
//   has_drawn                  present if loading has drawn from that generator, with no workers
//   max_jobs                   present if the sampler's next() and the loop have both drawn from it
//   sampler                    an archive, which the sampler has written
#pragma once

#include <torch/data/samplers/distributed.h>
#include <torch/data/samplers/random.h>
#include <torch/data/samplers/sequential.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ringloader/loader.hpp"

namespace ringloader::detail {

/// What decides which batches a position stands for, by the names of its fields.
using Shape = std::vector<std::pair<std::string, std::int64_t>>;

struct State {
  LoaderPosition position;
  bool shuffles_by_seed = false;
  at::Tensor generator;
  at::Tensor epoch_generator;
  bool has_drawn = false;
  std::optional<std::uint64_t> max_jobs;
};

using SaveSampler = std::function<void(torch::serialize::OutputArchive&)>;
/// The archive is null if the sampler saved nothing.
using LoadSampler = std::function<void(torch::serialize::InputArchive*, const State&)>;

void write_state(torch::serialize::OutputArchive& archive, const Shape& shape, const State& state,
                 const SaveSampler& save_sampler);
/// Throws std::invalid_argument, before it calls `load_sampler`, for a field that does not fit.
State read_state(torch::serialize::InputArchive& archive, const Shape& shape,
                 const LoadSampler& load_sampler);
/// Throws likewise if a loader with these settings would make other draws than the saved one.
void check_draws(const State& state, bool seed_per_batch, std::size_t max_jobs);

/// A distributed sampler does not save, or show, which share is its own.
struct Share : torch::data::samplers::DistributedSampler<> {
  static Shape of(const DistributedSampler& sampler) {
    return {{"num_replicas", sampler.*&Share::num_replicas_},
            {"rank", sampler.*&Share::rank_},
            {"sampler_size", sampler.*&Share::size_},
            {"allow_duplicates", sampler.*&Share::allow_duplicates_}};
  }
};

/// The other samplers do not show their size at all, so a copy runs to its end. A generated
/// dataset may be all but endless, so all sizes from a limit up count as the same.
std::int64_t size_of(auto sampler) {
  constexpr std::size_t kLimit = std::size_t{1} << 27;
  while (sampler.index() < kLimit && sampler.next(std::size_t{1} << 16)) continue;
  return static_cast<std::int64_t>(std::min(sampler.index(), kLimit));
}

template <typename Sampler>
Shape shape_of(const Sampler& sampler) {
  namespace stock = torch::data::samplers;
  constexpr std::array kinds{std::is_same_v<Sampler, stock::RandomSampler>,
                             std::is_same_v<Sampler, stock::SequentialSampler>,
                             std::is_same_v<Sampler, stock::DistributedRandomSampler>,
                             std::is_same_v<Sampler, stock::DistributedSequentialSampler>};
  Shape shape;
  if constexpr (std::is_convertible_v<Sampler*, stock::DistributedSampler<>*>) {
    shape = Share::of(sampler);
  } else if constexpr (kinds[0] || kinds[1]) {
    shape = {{"sampler_size", size_of(sampler)}};
  }
  shape.emplace(shape.begin(), "sampler_kind", std::ranges::find(kinds, true) - kinds.begin());
  return shape;
}

}  // namespace ringloader::detail
