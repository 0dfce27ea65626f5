#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ringloader/loader.hpp"
#include "ringloader/workers/parent/worker.hpp"

namespace ringloader::detail {

template <typename T>
engine::Request request_of(T value) {
  Writer writer;
  writer.write(std::move(value));
  return std::make_shared<const engine::Bytes>(engine::flatten(writer.encoder().finish()));
}

/// The worker processes of one C++ loader.
class Crew {
 public:
  Crew(Recipe recipe, const Loader::Options& options);
  Crew(const Crew&) = delete;
  ~Crew() { dismiss(); }

  /// Starts a process for seat `index`, which must be empty.
  std::shared_ptr<engine::Worker> hire(std::size_t index);
  /// Empties the seat of a dead worker, and returns its exit code.
  int reap(std::size_t index);
  /// Has all the workers end under one deadline, and does not wait.
  void stop();
  /// The same, and waits for them.
  void dismiss();

 private:
  struct Seat {
    std::shared_ptr<engine::Worker> worker;
    ipc::Child child;
  };

  ipc::Child launch(const engine::Worker& worker) const;

  Recipe recipe_;
  bool forks_;
  std::uint64_t seed_;
  std::uint64_t hired_ = 0;
  std::vector<std::optional<Seat>> seats_;
};

}  // namespace ringloader::detail
