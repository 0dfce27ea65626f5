// A worker's side of a C++ loader.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "ringloader/native/sample_log.hpp"
#include "ringloader/transfer.hpp"

namespace ringloader {

struct WorkerInfo {
  std::size_t id = 0;
  std::size_t num_workers = 1;
  std::uint64_t seed = 0;
};

/// In a worker, which one it is. Anywhere else, the only one of one.
const WorkerInfo& worker_info();

/// Makes batches, in a worker.
class Source {
 public:
  virtual ~Source() = default;

  /// Called as a worker starts and, with `seed_per_batch`, before each batch.
  virtual void seed(std::uint64_t /*seed*/) {}
  virtual void begin_epoch() {}
  /// False once this worker has nothing more for the epoch. An exception takes the batch's place.
  virtual bool load(Reader& request, Writer& batch) = 0;

  /// Samples that load() loads through this are timed, named in errors, and may be left out.
  SampleLog& samples() { return samples_; }

 private:
  SampleLog samples_;
};

/// How a worker comes by its source. It runs in the worker.
struct Recipe {
  /// For forked workers.
  std::function<std::unique_ptr<Source>()> make;
  /// For spawned ones: a SourceFactory's name, and its arguments.
  std::string factory;
  engine::Bytes arguments;
};

namespace detail {
void register_factory(const std::string& name,
                      std::function<std::unique_ptr<Source>(Reader&)> make);
}

/// Lets a spawned worker make a source from arguments. Define it at namespace scope, so that it is
/// registered before main() runs.
template <typename... Args>
class SourceFactory {
 public:
  using Function = std::function<std::unique_ptr<Source>(Args...)>;

  SourceFactory(std::string name, Function make) : name_(std::move(name)), make_(std::move(make)) {
    detail::register_factory(name_, [make = make_](Reader& arguments) {
      return std::apply(make, arguments.read<std::tuple<Args...>>());
    });
  }

  Recipe operator()(const Args&... args) const {
    Writer writer;
    writer.write(std::tuple<Args...>(args...));
    return {[make = make_, args...] { return make(args...); }, name_,
            engine::flatten(writer.encoder().finish())};
  }

 private:
  std::string name_;
  Function make_;
};

/// Call this first in main() if workers are spawned. In a worker it serves, and never returns.
void worker_main();

}  // namespace ringloader
