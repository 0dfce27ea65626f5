// A multi-process loader for C++ that needs no libtorch. ringloader/torch.hpp is built on it.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>

#include "ringloader/native/position.hpp"
#include "ringloader/native/stats.hpp"
#include "ringloader/pinning/pinner.hpp"
#include "ringloader/source.hpp"

namespace ringloader {

enum class StartMethod {
  kDefault,  ///< kFork on Linux, kSpawn on Windows.
  kFork,
  kSpawn,  ///< Runs the executable again. It needs a factory, and worker_main().
};

/// A source threw this message. The epoch can go on.
class SourceError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A worker died, which ends the epoch. The next one starts new workers.
class WorkerDied : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// No batch came in time. The epoch can go on.
class TimedOut : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Workers start with the loader, serve every epoch, and end with it. One thread drives it.
class Loader {
 public:
  using Pinning = engine::Pinner::Options;

  struct Options {
    std::size_t workers =
        1;  ///< With none, next() loads the batch, and exceptions keep their type.
    std::optional<std::size_t> max_jobs;  ///< Batches in flight. Two for each worker if not set.
    bool in_order = true;
    std::optional<std::chrono::milliseconds> timeout;
    StartMethod start_method = StartMethod::kDefault;
    std::uint64_t seed = 0;
    bool seed_per_batch = false;
    bool in_turn = false;  ///< Even with `seed_per_batch`, a batch does not go to any free worker.
    std::size_t max_worker_restarts = 0;
    std::size_t max_bad_samples = 0;  ///< In each epoch, of those that Source::samples() loads.
    /// You promise that what the source reads never changes, so a guess needs no check of that.
    bool has_fixed_inputs = false;
    std::optional<Pinning> pinning;
    /// Hears of restarts, bad samples and the like. By default they go to std::cerr.
    std::function<void(const std::string&)> warn;
    /// What stats() is to know of the source.
    bool is_stream = false;
    bool times_samples = false;
  };

  /// Writes the next request, or returns false at the end of the epoch.
  using Sampler = std::function<bool(Writer& request)>;

  Loader(Recipe recipe, Options options);

  /// An unfinished epoch is dropped. `reset` readies the sampler, unless the epoch is a resumed
  /// one. `guess` writes what it expects the next epoch's requests to be, and needs
  /// `seed_per_batch`. The workers load those as this epoch ends, and the loop gets them if the
  /// sampler then agrees and their files and shared memory have not changed. Only Linux shows that.
  void begin_epoch(Sampler sampler, const std::function<void()>& reset = {}, Sampler guess = {});
  /// Empty at the end of the epoch. A batch may outlive the loader.
  std::optional<Reader> next();
  /// Ends the workers now, and not with the loader. No epoch can follow.
  void join();

  LoaderStats stats() const;

  LoaderPosition position() const;
  /// The next epoch goes on from there. Its sampler must be where it was at position().
  void resume(LoaderPosition position);
  /// Takes a sampler from the start of an epoch to that position. False if it gives other requests.
  static bool replay(const Sampler& sampler, const LoaderPosition& position);

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace ringloader
