#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ringloader/loader.hpp"
#include "ringloader/supervisor/front_end.hpp"

namespace ringloader::detail {

template <typename T>
engine::Request request_of(T value) {
  Writer writer;
  writer.write(std::move(value));
  return std::make_shared<const engine::Bytes>(engine::flatten(writer.encoder().finish()));
}

/// Forks the workers of one C++ loader, or runs the program again for each.
class ProcessLauncher : public engine::Launcher {
 public:
  ProcessLauncher(Recipe recipe, const Loader::Options& options);
  ProcessLauncher(const ProcessLauncher&) = delete;
  ~ProcessLauncher() override { join(); }

  std::shared_ptr<engine::Worker> launch(std::size_t index) override;
  engine::Request setup(std::size_t index,
                        const std::optional<engine::Result>& handed_over) override;
  int reap(std::size_t index) override;
  /// Has all the workers end under one deadline, and waits for them.
  void join();

 private:
  struct Process {
    std::shared_ptr<engine::Worker> worker;
    ipc::Child child;
  };

  ipc::Child start_child(const engine::Worker& worker) const;

  Recipe recipe_;
  bool forks_;
  std::vector<std::optional<Process>> processes_;
};

}  // namespace ringloader::detail
