#include "ringloader/loader.hpp"

#include <iostream>

#include "launchers.hpp"
#include "ringloader/pinning/device_guard.hpp"
#include "ringloader/supervisor/supervisor.hpp"

namespace ringloader {
namespace {

using engine::Supervisor;
using Kind = Supervisor::Event::Kind;

const std::thread::id kMainThread = std::this_thread::get_id();

std::string samples_of(const engine::Request& request) {
  const engine::Payload payload = engine::unflatten(*request);
  engine::Decoder decoder(payload);
  if (payload.body.empty() || decoder.tag() != engine::Tag::kIndices) return "";
  std::string list;
  for (const std::int64_t index : decoder.indices()) {
    list += (list.empty() ? "" : ", ") + std::to_string(index);
  }
  return "[" + list + "]";
}

Loader::Options checked(Loader::Options options) {
  options.max_jobs = options.max_jobs.value_or(2 * options.workers);
  if (options.workers == 0 || options.max_jobs == 0U) {
    throw std::invalid_argument("a ringloader::Loader needs at least one worker and one job");
  }
  if (!options.warn) options.warn = [](const std::string& text) { std::cerr << text << '\n'; };
  return options;
}

}  // namespace

class Loader::State : public engine::FrontEnd {
 public:
  // The workers' seeds are kept apart from the epochs', which derive from the plain seed.
  State(Recipe recipe, Options options)
      : options_(checked(std::move(options))),
        launcher_(std::move(recipe), options_),
        supervisor_({options_.workers, ~options_.seed}, seeds_,
                    std::make_shared<engine::LoaderHistory>()) {
    supervisor_.start(*this);
  }

  void begin_epoch(Sampler sampler) {
    if (!supervisor_.running()) {
      launcher_.join();
      supervisor_.start(*this);
    } else if (sampler_) {  // A death before the first epoch counts against that epoch's restarts.
      throw_unless_ready(supervisor_.drain(*this));
    }
    Supervisor::Epoch epoch{.max_restarts = options_.max_worker_restarts};
    if (options_.seed_per_batch)
      epoch.seeds = seeds_->begin_epoch(options_.seed, engine::has_several_ranks());
    if (options_.timeout) epoch.timeout = std::chrono::duration<double>(*options_.timeout).count();
    sampler_ = std::move(sampler);
    supervisor_.begin_epoch(*this, std::move(epoch));
  }

  std::optional<Reader> next() {
    if (!sampler_) return std::nullopt;
    const auto pinner = supervisor_.pinner();
    const auto fence = [&] {
      if (pinner) pinner->fence(std::this_thread::get_id() == kMainThread);
    };
    fence();
    for (;;) {
      Supervisor::Event event = supervisor_.next(*this);
      if (event.kind == Kind::kEnd) {
        fence();  // For the small batches that have waited to share one.
        return std::nullopt;
      }
      throw_unless_ready(event);
      supervisor_.advance(*this);
      if (const auto warning = pinner ? pinner->take_warning() : std::nullopt) warn(*warning);
      engine::Result& result = event.delivery.result;
      if (result.failure) std::rethrow_exception(result.failure);
      if (result.status == engine::Status::kExhausted) continue;
      Reader reader(std::move(result.payload));
      if (result.status != engine::Status::kDone) throw SourceError(reader.read<std::string>());
      return reader;
    }
  }

  void check_origin() const {
    if (origin_.inherited()) {
      throw std::logic_error("this loader belongs to the process that forked this one");
    }
  }

  engine::Launcher& launcher() override { return launcher_; }
  std::string describe(const engine::Request& request) override { return samples_of(request); }
  void warn(const std::string& text) override { options_.warn(text); }

  engine::Pipeline::Options pipeline_options() override {
    return {
        {options_.workers, options_.max_jobs.value(), options_.in_order, options_.seed_per_batch},
        options_.pinning};
  }

  engine::Request next_request() override {
    Writer request;
    if (!sampler_(request)) return nullptr;
    return std::make_shared<const engine::Bytes>(engine::flatten(request.encoder().finish()));
  }

 private:
  // The last batches of a loader are dropped after its last next().
  struct FenceAtEnd {
    FenceAtEnd() = default;
    FenceAtEnd(const FenceAtEnd&) = delete;
    ~FenceAtEnd() {
      try {
        if (std::this_thread::get_id() == kMainThread) engine::DeviceGuard::instance().fence();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the memory stays pinned.
      }
    }
  };

  static void throw_unless_ready(const Supervisor::Event& event) {
    if (event.kind == Kind::kTimeout) throw TimedOut(event.message);
    if (event.kind == Kind::kDeath) throw WorkerDied(event.message);
    if (event.kind == Kind::kClosed) throw WorkerDied("this epoch was cut short: begin another");
  }

  ipc::Origin origin_;
  const Options options_;
  const std::shared_ptr<engine::SeedPlan> seeds_ = std::make_shared<engine::SeedPlan>();
  detail::ProcessLauncher launcher_;
  FenceAtEnd fence_;  // Before the supervisor, so that it comes after the end of the epoch.
  Supervisor supervisor_;
  Sampler sampler_;
};

Loader::Loader(Recipe recipe, Options options)
    : state_(ipc::make_process_local<State>(std::move(recipe), std::move(options))) {}

void Loader::begin_epoch(Sampler sampler) {
  state_->check_origin();
  state_->begin_epoch(std::move(sampler));
}

std::optional<Reader> Loader::next() {
  state_->check_origin();
  return state_->next();
}

}  // namespace ringloader
