#include "crew.hpp"

#include <cstdlib>

#include "ringloader/supervisor/seeds.hpp"
#include "serve.hpp"

namespace ringloader::detail {

Crew::Crew(Recipe recipe, const Loader::Options& options)
    : recipe_(std::move(recipe)),
      forks_(options.start_method == StartMethod::kFork ||
             (options.start_method == StartMethod::kDefault && ipc::Child::can_fork())),
      seed_(~options.seed),  // Apart from the epochs' seeds, which derive from the plain one.
      seats_(options.workers) {
  if (!forks_) check_spawnable(recipe_);
}

ipc::Child Crew::launch(const engine::Worker& worker) const {
  if (!forks_) return ipc::Child::rerun(worker.child_end());
  return ipc::Child::fork([&, parent = ipc::this_process()] {
    serve(parent, ipc::Handle(worker.child_end().native()), &recipe_);
    return EXIT_SUCCESS;
  });
}

std::shared_ptr<engine::Worker> Crew::hire(std::size_t index) {
  auto worker = engine::Worker::create();
  ipc::Child child = launch(*worker);
  try {
    worker->started(child.id());
  } catch (...) {
    worker.reset();  // The child ends when its channel hangs up.
    child.reap();
    throw;
  }
  seats_[index].emplace(Seat{worker, std::move(child)});
  const Buffer arguments(engine::Storage::copy_of(recipe_.arguments));
  worker->control(request_of(Briefing{index, seats_.size(), engine::derive_seed(seed_, hired_++),
                                      recipe_.factory, arguments}));
  return worker;
}

int Crew::reap(std::size_t index) {
  return std::exchange(seats_[index], std::nullopt).value().child.reap();
}

void Crew::stop() {
  const ipc::Deadline deadline = ipc::Clock::now() + engine::kStopTimeout;
  for (const auto& seat : seats_) {
    if (seat) seat->worker->stop(deadline);
  }
}

void Crew::dismiss() {
  stop();
  for (auto& seat : seats_) {
    if (!seat) continue;
    seat->worker->await_exit(ipc::kNever, ipc::Interruptible::kNo);
    seat->child.reap();
    seat.reset();
  }
}

}  // namespace ringloader::detail
