#pragma once

#include <memory>
#include <string>

#include "ringloader/pipeline/pipeline.hpp"

namespace ringloader::engine {

/// Starts worker processes: by a fork, by running the program again, or through Python.
class Launcher {
 public:
  virtual ~Launcher() = default;

  /// A process for place `index`: a new one, or an idle one that has been claimed.
  virtual std::shared_ptr<Worker> launch(std::size_t index) = 0;
  /// The request of that worker's Start message. `handed_over` is its predecessor's last answer.
  virtual Request setup(std::size_t index, const std::optional<Result>& handed_over) = 0;
  /// The exit code of the dead worker at that place.
  virtual int reap(std::size_t index) = 0;
};

/// What the supervisor asks of Python, or of the C++ loader. Any call may throw.
class FrontEnd {
 public:
  virtual ~FrontEnd() = default;

  virtual Launcher& launcher() = 0;
  /// Asked once the workers have started, so that none is forked after CUDA has begun.
  virtual Pipeline::Options pipeline_options() = 0;
  /// The sampler's next request. Null at its end.
  virtual Request next_request() = 0;
  /// The same for the next epoch, as far as it can be foreseen.
  virtual Request guess_request() { return nullptr; }
  virtual bool is_same(const Request& one, const Request& other) { return *one == *other; }
  /// The samples of a request, in words.
  virtual std::string describe(const Request& request) = 0;
  virtual void warn(const std::string& text) = 0;
};

}  // namespace ringloader::engine
