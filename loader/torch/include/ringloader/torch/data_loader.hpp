#pragma once

#include <torch/data/iterator.h>
#include <torch/data/worker_exception.h>

#include <optional>

#include "ringloader/supervisor/seeds.hpp"
#include "ringloader/torch/dataset_source.hpp"
#include "ringloader/torch/runtime.hpp"

namespace ringloader {
namespace detail {

/// A stateful dataset has no sampler: it is asked for a batch size each time.
struct NoSampler {};

template <typename Dataset>
struct BatchOf {
  using type = typename Dataset::BatchType;
};
template <typename Dataset>
  requires Dataset::is_stateful
struct BatchOf<Dataset> {
  using type = typename Dataset::BatchType::value_type;
};

}  // namespace detail

/// What make_data_loader() returns. It is used as libtorch's loaders are.
template <typename Dataset, typename Sampler>
class DataLoader {
 public:
  using BatchType = typename detail::BatchOf<Dataset>::type;
  using BatchRequestType = detail::RequestOf<Dataset>;
  using Iterator = torch::data::Iterator<BatchType>;

  DataLoader(Dataset dataset, Recipe recipe, Sampler sampler,
             const torch::data::DataLoaderOptions& options, const Options& ours)
      : options_(options),
        settings_(detail::engine_options(
            options_, ours, Dataset::is_stateful || std::is_integral_v<BatchRequestType>)),
        placer_{settings_.pinning.has_value(), ours.device()},
        dataset_(std::make_shared<Dataset>(std::move(dataset))),
        sampler_(std::move(sampler)) {
    if (options_.workers == 0) return;
    if (!recipe.make || !ours.sharded()) {  // A factory may pick a share, so each worker runs it.
      recipe.make = [dataset = dataset_] {
        detail::enter_worker();
        return std::make_unique<detail::DatasetSource<Dataset>>(dataset);
      };
    }
    workers_.emplace(std::move(recipe), settings_);
  }
  DataLoader(const DataLoader&) = delete;

  /// Starts an epoch. An earlier one may be unfinished.
  Iterator begin() {
    if (joined_) throw std::logic_error("this DataLoader's workers have been joined");
    if constexpr (!Dataset::is_stateful) sampler_.reset();
    if (workers_) {
      workers_->begin_epoch([this](Writer& writer) {
        auto request = next_request();
        if (request) writer.write(std::move(*request));
        return request.has_value();
      });
    } else {
      if constexpr (Dataset::is_stateful) dataset_->reset();
      batch_seeds_ = seeds_.begin_epoch(settings_.seed, engine::has_several_ranks());
      batches_ = 0;
    }
    return Iterator(
        std::make_unique<torch::data::detail::ValidIterator<BatchType>>([this] { return next(); }));
  }

  Iterator end() {
    return Iterator(std::make_unique<torch::data::detail::SentinelIterator<BatchType>>());
  }

  /// Ends the workers now, and not with the loader.
  void join() {
    joined_ = joined_ || workers_.has_value();
    workers_.reset();
  }

  const torch::data::FullDataLoaderOptions& options() const noexcept { return options_; }

 private:
  std::optional<BatchRequestType> next_request() {
    if constexpr (Dataset::is_stateful) {
      return options_.batch_size;
    } else {
      auto request = sampler_.next(options_.batch_size);
      if (!request || (options_.drop_last && request->size() < options_.batch_size)) return {};
      return static_cast<BatchRequestType>(std::move(*request));
    }
  }

  std::optional<BatchType> next() {
    if (joined_) return std::nullopt;
    std::optional<BatchType> batch = workers_ ? receive() : load_here();
    if (batch && (placer_.pin || placer_.device)) detail::walk(*batch, placer_);
    return batch;
  }

  std::optional<BatchType> receive() {
    try {
      std::optional<Reader> reader = workers_.value().next();
      return reader ? std::optional(reader->template read<BatchType>()) : std::nullopt;
    } catch (const SourceError&) {
      throw torch::data::WorkerException(std::current_exception());
    }
  }

  std::optional<BatchType> load_here() {
    auto request = next_request();
    if (!request) return std::nullopt;
    std::optional<detail::SeedScope> seeded;
    if (settings_.seed_per_batch) {
      Writer keys;
      keys.write(*request);
      seeded.emplace(batch_seeds_.of(batches_++, keys.encoder().finish().body));
    }
    return dataset_->get_batch(std::move(*request));
  }

  const torch::data::FullDataLoaderOptions options_;
  const Loader::Options settings_;
  const detail::Placer placer_;
  std::shared_ptr<Dataset> dataset_;
  Sampler sampler_;
  std::optional<Loader> workers_;
  bool joined_ = false;
  // Where there are no workers, what they would have derived their seeds from.
  engine::SeedPlan seeds_;
  engine::BatchSeeds batch_seeds_;
  std::uint64_t batches_ = 0;
};

}  // namespace ringloader
