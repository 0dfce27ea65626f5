#pragma once

#include <map>

#include "ringloader/batch/batch_seeds.hpp"
#include "ringloader/loader.hpp"
#include "ringloader/workers/parent/worker.hpp"

namespace ringloader::detail {

/// The sampler's next request. Null at its end.
engine::Request request_from(const Loader::Sampler& sampler);

/// The scheduler numbers its batches without gaps, but those that a position has pending may have
/// some. So a resumed epoch's first batches get other numbers, and keep their own for their seeds.
struct Numbering {
  std::uint64_t first = 0;
  std::vector<std::uint64_t> own;

  std::uint64_t own_number(std::uint64_t number) const {
    return number >= first && number - first < own.size() ? own[number - first] : number;
  }
};

/// Hands out an epoch's requests, and keeps each until the loop has had its batch.
class Progress {
 public:
  Progress(std::uint64_t seed, bool seed_per_batch)
      : position_{.seed = seed, .seed_per_batch = seed_per_batch} {}

  LoaderPosition position() const;
  void resume(LoaderPosition position);
  /// True from resume() until the next epoch begins.
  bool is_resuming() const { return is_resuming_; }
  bool in_epoch() const { return position_.in_epoch; }

  void begin_epoch(Loader::Sampler sampler, const std::function<void()>& reset);
  void end_epoch() { position_.in_epoch = false; }
  /// Of this epoch, or of one so many later. Nothing without `seed_per_batch`.
  std::optional<engine::BatchSeeds> seeds(std::uint64_t epochs_ahead = 0) const;
  const Numbering& numbering() const { return numbering_; }

  /// The scheduler's number for the next request.
  std::uint64_t next_number() const { return next_number_; }
  engine::Request next_request();
  void delivered(std::uint64_t number) { pending_.erase(number); }

 private:
  LoaderPosition position_;                           // Its own `pending` stays empty.
  std::map<std::uint64_t, engine::Request> pending_;  // By the scheduler's numbers.
  Numbering numbering_;
  std::uint64_t next_number_ = 0;
  bool is_resuming_ = false;
  Loader::Sampler sampler_;
};

}  // namespace ringloader::detail

template <>
struct ringloader::Fields<ringloader::detail::Numbering> {
  static auto of(detail::Numbering& numbering) { return std::tie(numbering.first, numbering.own); }
};
