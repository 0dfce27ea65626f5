// A multi-process loader for C++ that needs no libtorch. ringloader/torch.hpp is built on it.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>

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
    std::size_t workers = 1;
    std::optional<std::size_t> max_jobs;  ///< Batches in flight. Two for each worker if not set.
    bool in_order = true;
    std::optional<std::chrono::milliseconds> timeout;
    StartMethod start_method = StartMethod::kDefault;
    std::uint64_t seed = 0;
    bool seed_per_batch = false;
    std::size_t max_worker_restarts = 0;
    std::optional<Pinning> pinning;
    /// Hears of restarts, and of a change of pinning route. By default they go to std::cerr.
    std::function<void(const std::string&)> warn;
  };

  /// Writes the next request, or returns false at the end of the epoch.
  using Sampler = std::function<bool(Writer& request)>;

  Loader(Recipe recipe, Options options);

  /// An unfinished epoch is dropped.
  void begin_epoch(Sampler sampler);
  /// Empty at the end of the epoch. A batch may outlive the loader.
  std::optional<Reader> next();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace ringloader
