// A libtorch dataset whose examples are loaded once, and then shared by all workers.
#pragma once

#include <c10/util/Exception.h>
#include <torch/data/datasets/base.h>

#include <optional>
#include <stdexcept>
#include <vector>

#include "ringloader/cache/values.hpp"
#include "ringloader/torch/tensors.hpp"

namespace ringloader {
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

  CachedDataset(Inner dataset, std::optional<std::uint64_t> max_bytes)
      : dataset_(std::move(dataset)) {
    const std::optional<std::size_t> length = dataset_.size();
    if (!length) throw std::invalid_argument("ringloader::cached() needs a dataset with a size");
    try {
      store_ = engine::SharedStores::create({.length = *length, .max_bytes = max_bytes});
    } catch (const std::system_error& error) {
      TORCH_WARN("ringloader::cached() will load every example each time: ", error.what());
    }
  }

  Example get(std::size_t index) override {
    if (!store_) return load(index);
    if (const auto record = store_->find(index)) return read(*record);
    const engine::Generation generation = store_->count_miss();
    return keep(index, generation, load(index));
  }

  std::optional<std::size_t> size() const override { return dataset_.size(); }

  const Inner& dataset() const { return dataset_; }
  CacheInfo cache_info() const { return store_ ? store_->info() : CacheInfo(); }
  /// Empties the cache for all processes. Examples that have been handed out stay valid.
  void clear() const {
    if (store_) store_->clear();
  }

 private:
  Example load(std::size_t index) { return std::move(dataset_.get_batch({index}).at(0)); }

  static Example read(engine::Record& record) {
    return Reader(engine::payload_of(record)).read<Example>();
  }

  // A miss gives a copy too, so that a transform never edits a tensor of the dataset's own.
  Example keep(std::size_t index, engine::Generation generation, const Example& example) {
    std::optional<engine::Draft> draft;
    Writer writer(engine::Mode::kSample);
    try {
      writer.write(example);
      draft = writer.encoder().finish();
      if (const auto record = engine::store_draft(*store_, index, generation, *draft)) {
        record->publish();
        return read(*record);
      }
    } catch (const std::exception& error) {
      if (store_->claim_warning()) {
        TORCH_WARN("ringloader::cached() cannot store example ", index, ": ", error.what());
      }
    }
    return draft ? Reader(engine::copy_of_sample(*draft)).read<Example>() : example;
  }

  Inner dataset_;
  std::shared_ptr<engine::Store> store_;  // Null where the OS has refused one.
};

}  // namespace datasets

using datasets::CachedDataset;

/// Keeps each example of `dataset` in shared memory, up to `max_bytes` or else within half of the
/// memory that is available. Random steps belong in a .map() over the result.
template <typename Dataset>
CachedDataset<Dataset> cached(Dataset dataset, std::optional<std::uint64_t> max_bytes = {}) {
  return {std::move(dataset), max_bytes};
}

}  // namespace ringloader
