#include "launchers.hpp"

#include <cstdlib>

#include "serve.hpp"

namespace ringloader::detail {

ProcessLauncher::ProcessLauncher(Recipe recipe, const Loader::Options& options)
    : recipe_(std::move(recipe)),
      forks_(options.start_method == StartMethod::kFork ||
             (options.start_method == StartMethod::kDefault && ipc::Child::can_fork())),
      processes_(options.workers) {
  if (!forks_) check_spawnable(recipe_);
}

ipc::Child ProcessLauncher::start_child(const engine::Worker& worker) const {
  if (!forks_) return ipc::Child::rerun(worker.child_end());
  return ipc::Child::fork([&, parent = ipc::this_process()] {
    serve(parent, ipc::Handle(worker.child_end().native()), &recipe_);
    return EXIT_SUCCESS;
  });
}

std::shared_ptr<engine::Worker> ProcessLauncher::launch(std::size_t index) {
  auto worker = engine::Worker::create();
  ipc::Child child = start_child(*worker);
  try {
    worker->started(child.id());
  } catch (...) {
    worker.reset();  // The child ends when its channel hangs up.
    child.reap();
    throw;
  }
  processes_[index].emplace(Process{worker, std::move(child)});
  return worker;
}

engine::Request ProcessLauncher::setup(std::size_t /*index*/,
                                       const std::optional<engine::Result>& /*handed_over*/) {
  return request_of(
      FactoryCall{recipe_.factory, Buffer(engine::Storage::copy_of(recipe_.arguments))});
}

int ProcessLauncher::reap(std::size_t index) {
  return std::exchange(processes_[index], std::nullopt).value().child.reap();
}

void ProcessLauncher::join() {
  const ipc::Deadline deadline = ipc::Clock::now() + engine::kStopTimeout;
  for (const auto& process : processes_) {
    if (process) process->worker->stop(deadline);
  }
  for (std::size_t index = 0; index < processes_.size(); ++index) {
    if (!processes_[index]) continue;
    processes_[index]->worker->await_exit(ipc::kNever, ipc::Interruptible::kNo);
    reap(index);
  }
}

}  // namespace ringloader::detail
