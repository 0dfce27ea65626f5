#pragma once

#include <memory>
#include <string>

#include "ringloader/cache/values.hpp"
#include "ringloader/torch/dataset_source.hpp"

namespace ringloader {

/// A dataset, and the way for a spawned worker to make its like.
template <typename Dataset>
struct Reproducible {
  Dataset dataset;
  Recipe recipe;
};

/// A named function that makes a dataset from arguments. Define it at namespace scope:
///
///     const ringloader::DatasetFactory digits("digits", make_digits);
///     ...
///     ringloader::make_data_loader(digits(path), options);
template <typename Dataset, typename... Args>
class DatasetFactory {
  using Addresses = engine::SharedStores::Addresses;

 public:
  DatasetFactory(std::string name, Dataset (*make)(Args...))
      : make_(make),
        sources_(std::move(name),
                 [make](const at::Tensor& random, const Addresses& caches, auto&&... args) {
                   detail::enter_worker();
                   detail::set_generator_state(random);  // A random split must be the parent's.
                   const engine::SharedStores stores(caches);
                   return std::make_unique<detail::DatasetSource<Dataset>>(
                       std::make_shared<Dataset>(make(std::forward<decltype(args)>(args)...)));
                 }) {}

  Reproducible<Dataset> operator()(const std::decay_t<Args>&... args) const {
    const at::Tensor random = detail::generator_state();
    engine::SharedStores stores;
    Dataset dataset = make_(args...);
    return {std::move(dataset), sources_(random, stores.addresses(), args...)};
  }

 private:
  Dataset (*make_)(Args...);
  SourceFactory<at::Tensor, Addresses, std::decay_t<Args>...> sources_;
};

}  // namespace ringloader
