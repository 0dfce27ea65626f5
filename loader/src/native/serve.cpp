#include "serve.hpp"

#include <cstdio>
#include <cstdlib>
#include <map>

#include "ringloader/supervisor/seeds.hpp"
#include "ringloader/workers/child/worker_loop.hpp"

namespace ringloader {
namespace {

using engine::Status;

WorkerInfo this_worker;
bool worker_main_was_called = false;

auto& factories() {
  static std::map<std::string, std::function<std::unique_ptr<Source>(Reader&)>> by_name;
  return by_name;
}

// Runs `step`, and returns the message of whatever it throws.
template <typename Step>
std::optional<std::string> failure_of(Step step) {
  try {
    step();
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

class Server {
 public:
  Server(engine::WorkerLoop& loop, const Recipe* recipe) : loop_(loop), recipe_(recipe) {}

  void run() {
    while (auto job = loop_.next()) {
      Reader request(std::move(job->request));
      loop_.publish(job->kind == engine::TaskKind::kControl ? obey(request)
                                                            : load(job->number, request));
    }
  }

 private:
  Status obey(Reader& message) {
    if (!std::exchange(briefed_, true)) {
      failure_ = failure_of([&] { start(message.read<detail::Briefing>()); });
    } else if (source_) {
      epoch_seed_ = message.read<detail::EpochSeed>();
      exhausted_ = false;
      failure_ = failure_of([&] { source_->begin_epoch(); });
    }
    return Status::kSkipped;
  }

  void start(const detail::Briefing& briefing) {
    const auto& [id, num_workers, seed, factory, arguments] = briefing;
    this_worker = {id, num_workers, seed};
    if (recipe_ != nullptr) {
      source_ = recipe_->make();
    } else if (const auto found = factories().find(factory); found != factories().end()) {
      Reader reader(engine::unflatten({arguments.data(), arguments.size()}));
      source_ = found->second(reader);
    } else {
      throw std::logic_error(
          "the factory '" + factory +
          "' did not exist when worker_main() ran: define it at namespace scope");
    }
    source_->seed(seed);
  }

  Status load(std::uint64_t number, Reader& request) {
    const auto failure = failure_ ? failure_ : failure_of([&] {
      if (epoch_seed_) source_->seed(engine::derive_seed(*epoch_seed_, number));
      Writer batch(&loop_.slot());
      exhausted_ = exhausted_ || !source_->load(request, batch);
      loop_.lap(&engine::Timing::fetch);
      loop_.slot().pack(batch.encoder().finish());
    });
    if (!failure) return exhausted_ ? Status::kExhausted : Status::kDone;
    Writer message;
    message.write(*failure);
    loop_.slot().pack(message.encoder().finish());
    return Status::kFailed;
  }

  engine::WorkerLoop& loop_;
  const Recipe* recipe_;
  std::unique_ptr<Source> source_;
  std::optional<std::string> failure_;  // Of starting, or of beginning this epoch.
  detail::EpochSeed epoch_seed_;
  bool briefed_ = false;
  bool exhausted_ = false;
};

}  // namespace

const WorkerInfo& worker_info() {
  return this_worker;
}

void worker_main() {
  worker_main_was_called = true;
  if (auto inherited = ipc::take_inherited_handle()) {
    detail::serve(inherited->parent, std::move(inherited->handle), nullptr);
    std::fflush(nullptr);
    std::_Exit(EXIT_SUCCESS);  // Not exit(): the loop's threads still run.
  }
}

namespace detail {

void register_factory(const std::string& name,
                      std::function<std::unique_ptr<Source>(Reader&)> make) {
  if (!factories().emplace(name, std::move(make)).second) {
    throw std::logic_error("two ringloader factories are named '" + name + "'");
  }
}

void serve(ipc::ProcessId parent, ipc::Handle channel, const Recipe* recipe) {
  Server(engine::WorkerLoop::join(parent, std::move(channel)), recipe).run();
}

// A worker that got past worker_main() would fail here too, so no program spawns without end.
void check_spawnable(const Recipe& recipe) {
  if (!worker_main_was_called) {
    throw std::logic_error(
        "spawned workers run this executable again: call ringloader::worker_main() first in "
        "main()");
  }
  if (recipe.factory.empty()) {
    throw std::logic_error(
        "a spawned worker cannot be handed a dataset: make it with a ringloader::DatasetFactory");
  }
}

}  // namespace detail
}  // namespace ringloader
