// libtorch's make_data_loader, with worker processes on a shared-memory ring.
#pragma once

#include <torch/data/samplers/random.h>

#include "ringloader/torch/cached.hpp"
#include "ringloader/torch/data_loader.hpp"
#include "ringloader/torch/factory.hpp"
#include "ringloader/torch/images.hpp"

namespace ringloader {
namespace detail {

template <typename Dataset>
Reproducible<Dataset> reproducible(Dataset dataset) {
  return {std::move(dataset), {}};
}

template <typename Dataset>
Reproducible<Dataset> reproducible(Reproducible<Dataset> made) {
  return made;
}

template <typename T>
concept IsSampler = std::is_same_v<T, NoSampler> || requires(T sampler) { sampler.next(1); };

}  // namespace detail

/// `dataset` is a libtorch dataset, or what a DatasetFactory returns.
template <typename Dataset, detail::IsSampler Sampler>
auto make_data_loader(Dataset dataset, Sampler sampler,
                      const torch::data::DataLoaderOptions& options, const Options& ours = {}) {
  auto made = detail::reproducible(std::move(dataset));
  return std::make_unique<DataLoader<decltype(made.dataset), Sampler>>(
      std::move(made.dataset), std::move(made.recipe), std::move(sampler), options, ours);
}

/// Makes a `Sampler` for the dataset's size. A stateful dataset gets none.
template <typename Sampler = torch::data::samplers::RandomSampler, typename Dataset>
auto make_data_loader(Dataset dataset, const torch::data::DataLoaderOptions& options = {},
                      const Options& ours = {}) {
  auto made = detail::reproducible(std::move(dataset));
  if constexpr (decltype(made.dataset)::is_stateful) {
    return ringloader::make_data_loader(std::move(made), detail::NoSampler(), options, ours);
  } else {
    const std::optional<std::size_t> size = made.dataset.size();
    TORCH_CHECK(size.has_value(), "a dataset with no size needs a sampler of its own");
    return ringloader::make_data_loader(std::move(made), Sampler(*size), options, ours);
  }
}

}  // namespace ringloader
