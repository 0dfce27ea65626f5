#pragma once

#include <torch/data/iterator.h>
#include <torch/data/worker_exception.h>

#include <optional>

#include "ringloader/batch/batch_seeds.hpp"
#include "ringloader/torch/dataset_source.hpp"
#include "ringloader/torch/runtime.hpp"
#include "ringloader/torch/state.hpp"

namespace ringloader {
namespace detail {

/// A stateful dataset has no sampler: it is asked for a batch size each time.
struct NoSampler {};

}  // namespace detail

/// What make_data_loader() returns. It is used as libtorch's loaders are.
template <typename Dataset, typename Sampler>
class DataLoader {
  using InputArchive = torch::serialize::InputArchive;
  using OutputArchive = torch::serialize::OutputArchive;

 public:
  using BatchType = typename detail::BatchOf<Dataset>::type;
  using BatchRequestType = detail::RequestOf<Dataset>;
  using Iterator = torch::data::Iterator<BatchType>;

  DataLoader(Dataset dataset, Recipe recipe, Sampler sampler,
             const torch::data::DataLoaderOptions& options, const Options& ours)
      : options_(options),
        settings_(detail::engine_options(
            options_, ours,
            {kHasPosition, detail::HasIndices<Dataset>, detail::loads_singly<Dataset>})),
        placer_{settings_.pinning.has_value(), ours.device()},
        prefetches_(ours.prefetch_next_epoch()),
        dataset_(std::make_shared<Dataset>(std::move(dataset))),
        sampler_(std::move(sampler)),
        loader_(completed(std::move(recipe), ours.sharded()), settings_) {}
  DataLoader(const DataLoader&) = delete;

  /// Starts an epoch, or after load() goes on with one. An earlier one may be unfinished.
  Iterator begin() {
    const auto reset = [this] {
      epoch_generator_ = detail::generator_state();
      if (shuffles_by_seed_) {
        reset_by_seed(sampler_, loader_.position());
      } else if constexpr (!Dataset::is_stateful) {
        sampler_.reset();
      }
      draws_.position = detail::generator_position();
    };
    loader_.begin_epoch(requests(), reset, prefetches_ ? guesses() : Loader::Sampler());
    return Iterator(
        std::make_unique<torch::data::detail::ValidIterator<BatchType>>([this] { return next(); }));
  }

  Iterator end() {
    return Iterator(std::make_unique<torch::data::detail::SentinelIterator<BatchType>>());
  }

  /// Ends the workers now, and not with the loader.
  void join() { loader_.join(); }

  const torch::data::FullDataLoaderOptions& options() const noexcept { return options_; }
  /// Where the time has gone since the loader was made.
  LoaderStats stats() const { return loader_.stats(); }

  /// Saves the place after the batch that the loop has had last, and libtorch's CPU generator.
  void save(OutputArchive& archive) const {
    detail::State state{loader_.position(), shuffles_by_seed_, detail::generator_state(),
                        epoch_generator_, has_drawn_};
    if (draws_.are_mixed()) state.max_jobs = sampler_lead();
    detail::write_state(archive, shape(), state, [this](OutputArchive& own) {
      if constexpr (kSamplerSaves) sampler_.save(own);
    });
  }

  /// Sets libtorch's CPU generator, and has the next begin() go on from the saved place. A state
  /// that does not fit is a std::invalid_argument that names the field.
  void load(InputArchive& archive) {
    detail::State state =
        detail::read_state(archive, shape(), [this](InputArchive* own, const detail::State& saved) {
          detail::check_draws(saved, settings_.seed_per_batch, sampler_lead());
          if (own == nullptr || !kSamplerSaves) return replay_sampler(saved);
          if constexpr (kSamplerSaves) sampler_.load(*own);
        });
    loader_.resume(std::move(state.position));
    shuffles_by_seed_ = state.shuffles_by_seed;
    has_drawn_ = state.has_drawn;
    epoch_generator_ = state.epoch_generator;
    detail::set_generator_state(state.generator);
    draws_ = {state.max_jobs.has_value(), state.max_jobs.has_value(), detail::generator_position()};
  }

  // For torch::save() and torch::load().
  friend OutputArchive& operator<<(OutputArchive& archive, const DataLoader& loader) {
    loader.save(archive);
    return archive;
  }
  friend InputArchive& operator>>(InputArchive& archive, DataLoader& loader) {
    loader.load(archive);
    return archive;
  }

 private:
  static constexpr bool kHasPosition = Dataset::is_stateful || std::is_integral_v<BatchRequestType>;
  static constexpr bool kSamplerSaves =
      requires(const Sampler& sampler, OutputArchive& archive) { sampler.save(archive); };

  Recipe completed(Recipe recipe, bool sharded) {
    using Source = detail::DatasetSource<Dataset>;
    if (options_.workers == 0) {
      recipe.make = [this] { return std::make_unique<Source>(dataset_, &loaded_here_); };
    } else if (!recipe.make || !sharded) {  // A factory may pick a share, so each worker runs it.
      recipe.make = [dataset = dataset_] {
        detail::enter_worker();
        return std::make_unique<Source>(dataset);
      };
    }
    return recipe;
  }

  bool write_request(Sampler& sampler, Writer& writer) const {
    if constexpr (Dataset::is_stateful) {
      writer.write<BatchRequestType>(options_.batch_size);
    } else {
      auto request = sampler.next(options_.batch_size);
      if (!request || (options_.drop_last && request->size() < options_.batch_size)) return false;
      writer.write(static_cast<BatchRequestType>(std::move(*request)));
    }
    return true;
  }

  Loader::Sampler requests() {
    return [this](Writer& writer) {
      return draws_.watch([&] { return write_request(sampler_, writer); });
    };
  }

  std::size_t sampler_lead() const { return options_.workers > 0 ? options_.max_jobs : 0; }

  // The copy is made at the first call, when the sampler has come to the end of its epoch.
  Loader::Sampler guesses() {
    return [this, copy = std::shared_ptr<Sampler>()](Writer& writer) mutable -> bool {
      if constexpr (std::is_copy_constructible_v<Sampler>) {
        if (!copy) {
          copy = std::make_shared<Sampler>(sampler_);
          Writer unused;
          if (write_request(*copy, unused)) return false;  // The epoch has not ended after all.
          reset_by_seed(*copy, loader_.position());
          if (write_request(sampler_, unused)) {
            while (write_request(sampler_, unused)) continue;
            throw std::logic_error("the copies of its sampler share their state");
          }
        }
        const detail::SeedScope undo_draws(0);
        return write_request(*copy, writer);
      } else {
        throw std::logic_error("its sampler cannot be copied");
      }
    };
  }

  // For the epoch after `position`. Nobody could foresee a draw from the loop's own generator.
  static void reset_by_seed(Sampler& sampler, const LoaderPosition& position) {
    const detail::SeedScope seeded(engine::derive_seed(position.seed, ~position.epochs - 1));
    if constexpr (!Dataset::is_stateful) sampler.reset();
  }

  std::optional<BatchType> next() {
    std::optional<BatchType> batch;
    try {
      const bool may_draw = !settings_.seed_per_batch && !has_drawn_;
      const std::uint64_t before = may_draw ? detail::generator_position() : 0;
      std::optional<Reader> reader = loader_.next();
      if (may_draw) has_drawn_ = detail::generator_position() != before;
      if (!reader) return std::nullopt;
      batch = options_.workers == 0 ? std::exchange(loaded_here_, std::nullopt)
                                    : reader->template read<BatchType>();
    } catch (const SourceError&) {
      throw torch::data::WorkerException(std::current_exception());
    }
    if (placer_.pin || placer_.device) detail::walk(*batch, placer_);
    return batch;
  }

  detail::Shape shape() const {
    if (kHasPosition) {
      throw std::logic_error(
          "save() and load() need a dataset that is read by index: the place of a stateful or "
          "stream dataset is in each worker's own copy");
    }
    if (!sampler_shape_) sampler_shape_ = detail::shape_of(sampler_);
    detail::Shape shape = *sampler_shape_;
    shape.insert(shape.begin(), {{"batch_size", options_.batch_size},
                                 {"drop_last", options_.drop_last},
                                 {"dataset_size", dataset_->size().value_or(0)}});
    return shape;
  }

  // A sampler that saves nothing goes through the saved epoch again, and has to repeat itself.
  void replay_sampler(const detail::State& state) {
    const LoaderPosition& position = state.position;
    if (position.epochs == 0) return;
    const detail::SeedScope undo_draws(0);
    detail::set_generator_state(state.epoch_generator);
    if (state.shuffles_by_seed) {
      reset_by_seed(sampler_, {.seed = position.seed, .epochs = position.epochs - 1});
    } else if constexpr (!Dataset::is_stateful) {
      sampler_.reset();
    }
    if (Loader::replay(requests(), position)) return;
    throw std::invalid_argument(
        "the loader cannot take this state: its sampler saved nothing, and now gives other "
        "indices. Give the sampler a save() and a load()");
  }

  const torch::data::FullDataLoaderOptions options_;
  const Loader::Options settings_;
  const detail::Placer placer_;
  const bool prefetches_;
  bool shuffles_by_seed_ = prefetches_;
  bool has_drawn_ = false;  // Whether loading has drawn from the loop's own generator.
  std::shared_ptr<Dataset> dataset_;
  Sampler sampler_;
  mutable std::optional<detail::Shape> sampler_shape_;  // Finding it may take a pass over an epoch.
  detail::SamplerDraws draws_;
  at::Tensor epoch_generator_ = detail::generator_state();  // As the last reset() found it.
  std::optional<BatchType> loaded_here_;
  Loader loader_;
};

}  // namespace ringloader
