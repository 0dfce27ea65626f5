// A libtorch dataset whose examples are loaded once, and then shared by all workers.
#pragma once

#include <torch/arg.h>
#include <torch/data/datasets/base.h>

#include <optional>
#include <stdexcept>
#include <vector>

#include "ringloader/native/example_cache.hpp"
#include "ringloader/torch/runtime.hpp"
#include "ringloader/torch/tensors.hpp"

namespace ringloader {

struct CacheOptions {
  /// By default, half of the memory that is available, or of the directory's free space.
  TORCH_ARG(std::optional<std::uint64_t>, max_bytes);
  /// Keep the examples in files, which later runs use too. It needs a key.
  TORCH_ARG(std::filesystem::path, directory);
  /// Stands for the dataset's data and code. Change it whenever they change.
  TORCH_ARG(std::string, key);
  /// Load a few examples again, to catch random steps and changes.
  TORCH_ARG(bool, check) = true;
};

// In ringloader itself, the class would draw our make_data_loader() into libtorch's own calls.
namespace datasets {

/// Copies of it share one cache, which any number of threads may use.
template <typename Inner>
class CachedDataset : public torch::data::datasets::Dataset<CachedDataset<Inner>,
                                                            typename Inner::BatchType::value_type> {
 public:
  using Example = typename Inner::BatchType::value_type;
  static_assert(!Inner::is_stateful &&
                    std::is_same_v<typename Inner::BatchType, std::vector<Example>>,
                "cache a dataset of single examples, and .map() Stack over the result");

  CachedDataset(Inner dataset, const CacheOptions& options)
      : dataset_(std::move(dataset)),
        cache_({length_of(dataset_), options.max_bytes(), options.directory(), options.key(),
                options.check(), detail::warn}) {}

  Example get(std::size_t index) override {
    Entry entry(dataset_, index);
    std::optional<engine::Payload> copy = cache_.get(index, entry);
    return copy ? Reader(std::move(*copy)).read<Example>() : std::move(entry.example);
  }

  std::optional<std::size_t> size() const override { return dataset_.size(); }

  const Inner& dataset() const { return dataset_; }
  CacheInfo cache_info() const { return cache_.info(); }
  /// Empties the cache for all processes. Examples that have been handed out stay valid.
  void clear() const { cache_.clear(); }

 private:
  struct Entry : detail::ExampleCache::Entry {
    Entry(Inner& source, std::size_t place) : dataset(source), index(place) {}

    void load() override { example = std::move(dataset.get_batch({index}).at(0)); }
    void write(Writer& writer) override { writer.write(example); }
    std::uint64_t random_state() override { return detail::generator_position(); }

    engine::Bytes values_of(engine::Payload payload) override {
      auto stored = Reader(std::move(payload)).read<Example>();
      detail::ValueReader reader;
      detail::walk(stored, reader);
      return std::move(reader.values.bytes());
    }

    Inner& dataset;
    std::size_t index;
    Example example{};
  };

  static std::uint64_t length_of(const Inner& dataset) {
    if (const std::optional<std::size_t> length = dataset.size()) return *length;
    throw std::invalid_argument("ringloader::cached() needs a dataset with a size");
  }

  Inner dataset_;
  detail::ExampleCache cache_;
};

}  // namespace datasets

using datasets::CachedDataset;

/// Keeps each example of `dataset` in shared memory or on disk. Random steps belong in a .map()
/// over the result.
template <typename Dataset>
CachedDataset<Dataset> cached(Dataset dataset, const CacheOptions& options) {
  return {std::move(dataset), options};
}

template <typename Dataset>
CachedDataset<Dataset> cached(Dataset dataset, std::optional<std::uint64_t> max_bytes = {}) {
  return {std::move(dataset), CacheOptions().max_bytes(max_bytes)};
}

}  // namespace ringloader
