#include "serve.hpp"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include "bad_samples.hpp"
#include "ringloader/workers/child/worker_loop.hpp"

namespace ringloader {
namespace {

using engine::Status;

WorkerInfo this_worker;
std::thread::id main_thread = std::this_thread::get_id();
bool worker_main_was_called = false;

auto& factories() {
  static std::map<std::string, std::function<std::unique_ptr<Source>(Reader&)>> by_name;
  return by_name;
}

class Server {
 public:
  Server(engine::WorkerLoop& loop, const Recipe* recipe) : loop_(loop), recipe_(recipe) {}

  void run() {
    while (auto job = loop_.next()) {
      const auto* fetch = std::get_if<engine::Fetch>(&job->message);
      loop_.publish(fetch != nullptr ? load(*fetch, std::move(job->request))
                                     : obey(job->message, Reader(std::move(job->request))));
    }
  }

 private:
  // Runs `step`, and returns the message of whatever it throws.
  template <typename Step>
  static std::optional<std::string> failure_of(Step step, const SampleLog& samples = {}) {
    try {
      step();
      return std::nullopt;
    } catch (...) {
      return samples.describe_error();
    }
  }

  Status obey(const engine::Message& message, Reader request) {
    if (const auto* job = std::get_if<engine::Start>(&message)) {
      failure_ = failure_of([&] { start(*job, request.read<detail::FactoryCall>()); });
    } else if (const auto* epoch = std::get_if<engine::BeginEpoch>(&message); epoch && source_) {
      seeds_ = epoch->seeds;
      std::optional<detail::InputLogAddress> logs;
      std::tie(numbering_, skips_, logs) = request.read<detail::EpochArgument>();
      end_guess();
      exhausted_ = false;
      failure_ = failure_of([&] {
        if (logs) detail::input_log::open(*logs, this_worker.id);
        source_->begin_epoch();
      });
    } else if (const auto* ahead = std::get_if<engine::LoadAhead>(&message)) {
      ahead_ = ahead->seeds;
      detail::input_log::begin();
    } else if (std::holds_alternative<engine::Rewind>(message)) {
      end_guess();  // Each batch is seeded, so there is nothing else to undo.
    }
    return Status::kSkipped;
  }

  void end_guess() {
    if (std::exchange(ahead_, std::nullopt)) detail::input_log::clear();
  }

  void start(const engine::Start& job, const detail::FactoryCall& call) {
    const auto& [factory, arguments] = call;
    this_worker = {job.index, job.workers, engine::derive_seed(job.base_seed, job.index)};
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
    source_->seed(this_worker.seed);
  }

  void make_batch(engine::Fetch fetch, engine::Payload keys) {
    SampleLog& samples = source_->samples();
    samples.begin_batch(loop_.timer(), skips_);
    if (ahead_) {
      source_->seed(ahead_->of(fetch.number, keys.body));
    } else if (seeds_) {
      source_->seed(seeds_->of(numbering_.own_number(fetch.number), keys.body));
    }
    Reader request(std::move(keys));
    Writer batch(&loop_.slot());
    exhausted_ = exhausted_ || !source_->load(request, batch);
    samples.end_batch();
    if (skips_) detail::append_failures(batch, samples.left_out());
    loop_.slot().pack(batch.encoder().finish());
  }

  Status load(engine::Fetch fetch, engine::Payload keys) {
    if (ahead_) detail::input_log::note_memory();
    const auto failure =
        failure_ ? failure_
                 : failure_of([&] { make_batch(fetch, std::move(keys)); }, source_->samples());
    if (ahead_) detail::input_log::note_memory();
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
  std::optional<engine::BatchSeeds> seeds_;
  std::optional<engine::BatchSeeds> ahead_;  // Of the next epoch, while its batches are loaded.
  detail::Numbering numbering_;
  bool skips_ = false;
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

bool is_main_thread() {
  return std::this_thread::get_id() == main_thread;
}

void serve(ipc::ProcessId parent, ipc::Handle channel, const Recipe* recipe) {
  main_thread = std::this_thread::get_id();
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
