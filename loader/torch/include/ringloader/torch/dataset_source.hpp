// A libtorch dataset as a Source.
#pragma once

#include <cstdlib>

#include "ringloader/ipc/this_process.hpp"
#include "ringloader/torch/fetch.hpp"

namespace ringloader::detail {

template <typename Dataset>
struct BatchOf {
  using type = typename Dataset::BatchType;
};
template <typename Dataset>
  requires Dataset::is_stateful
struct BatchOf<Dataset> {
  using type = typename Dataset::BatchType::value_type;
};

template <typename Dataset>
class DatasetSource : public Source {
 public:
  using Batch = std::optional<typename BatchOf<Dataset>::type>;

  /// A loader with no workers takes each batch from `in_the_loop`, as it is.
  explicit DatasetSource(std::shared_ptr<Dataset> dataset, Batch* in_the_loop = nullptr)
      : dataset_(std::move(dataset)), in_the_loop_(in_the_loop) {}

  void seed(std::uint64_t seed) override {
    if (in_the_loop_ != nullptr) {
      seed_ = seed;
    } else {
      seed_torch(seed);
      std::srand(static_cast<unsigned>(seed));
    }
  }

  void begin_epoch() override {
    if constexpr (Dataset::is_stateful) dataset_->reset();
  }

  bool load(Reader& request, Writer& slot) override {
    if (in_the_loop_ != nullptr) {
      std::optional<SeedScope> seeded;
      std::optional<ipc::RandScope> seeded_rand;
      if (seed_) {
        seeded.emplace(*seed_);
        seeded_rand.emplace(static_cast<unsigned>(*seed_));
      }
      return (*in_the_loop_ = fetch(request, nullptr)).has_value();
    }
    Batch batch = fetch(request, &slot);
    if (batch) slot.write(std::move(*batch));
    return batch.has_value();
  }

 private:
  Batch fetch(Reader& reader, Writer* slot) {
    auto request = reader.read<RequestOf<Dataset>>();
    try {
      return Fetcher(request, samples(), slot).fetch(*dataset_);
    } catch (...) {
      if constexpr (HasIndices<Dataset>) samples().blame(request);
      throw;
    }
  }

  std::shared_ptr<Dataset> dataset_;
  Batch* in_the_loop_;
  std::optional<std::uint64_t> seed_;  // The loop's generator has it only during a load.
};

}  // namespace ringloader::detail
