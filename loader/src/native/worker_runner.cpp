#include "launchers.hpp"
#include "ringloader/native/example_cache.hpp"
#include "ringloader/pinning/device_guard.hpp"
#include "ringloader/pipeline/loop_clock.hpp"
#include "ringloader/supervisor/supervisor.hpp"
#include "runner.hpp"
#include "serve.hpp"

namespace ringloader::detail {
namespace {

using engine::Supervisor;
using Kind = Supervisor::Event::Kind;

constexpr int kMostWrongGuesses = 3;

class WorkerRunner : public Runner, public engine::FrontEnd {
 public:
  // The workers' seeds are kept apart from the epochs', which derive from the plain seed.
  WorkerRunner(Run& run, Recipe recipe)
      : run_(run),
        options_(run.options),
        launcher_(std::move(recipe), options_),
        supervisor_({options_.workers, ~options_.seed}, std::make_shared<engine::SeedPlan>(),
                    run.history) {
    supervisor_.start(*this);
  }

  void drain() override {
    if (!supervisor_.running()) {
      launcher_.join();
      supervisor_.start(*this);
    } else if (has_begun_) {  // A death before the first epoch counts against that one's restarts.
      throw_unless_ready(supervisor_.drain(*this));
    }
  }

  void begin_epoch(Loader::Sampler guess) override {
    const Progress& progress = run_.progress;
    if (inputs_have_changed()) supervisor_.drop_guess();
    if (guess && !options_.has_fixed_inputs && !input_logs_) input_logs_.emplace(options_.workers);
    const EpochArgument argument{
        progress.numbering(), options_.max_bad_samples > 0,
        input_logs_ ? std::optional(input_logs_->address()) : std::nullopt};
    Supervisor::Epoch epoch{.arguments = std::vector(options_.workers, request_of(argument)),
                            .seeds = progress.seeds(),
                            .max_restarts = options_.max_worker_restarts,
                            .first_number = progress.numbering().first};
    if (options_.timeout) epoch.timeout = std::chrono::duration<double>(*options_.timeout).count();
    guess_ = std::move(guess);
    if (guess_) epoch.load_ahead = {progress.seeds(/*epochs_ahead=*/1)};
    has_begun_ = true;
    clock_.begin_epoch();
    if (const auto was_right = supervisor_.begin_epoch(*this, std::move(epoch))) judge(*was_right);
  }

  std::optional<Reader> next() override {
    clock_.enter();
    const auto pinner = supervisor_.pinner();
    const auto fence = [&] {
      if (pinner) pinner->fence(is_main_thread());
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
      run_.progress.delivered(result.batch.value().number);
      if (result.failure) std::rethrow_exception(result.failure);
      if (result.status == engine::Status::kExhausted) continue;
      if (result.status != engine::Status::kDone) {
        throw SourceError(Reader(std::move(result.payload)).read<std::string>());
      }
      if (options_.max_bad_samples > 0) run_.budget.admit(failures_in(result.payload));
      clock_.leave(*run_.history);
      return Reader(std::move(result.payload));
    }
  }

  engine::Launcher& launcher() override { return launcher_; }
  std::string describe(const engine::Request& request) override { return name_samples(request); }
  void warn(const std::string& text) override { options_.warn(text); }

  engine::Pipeline::Options pipeline_options() override {
    return {{options_.workers, options_.max_jobs.value(), options_.in_order,
             options_.seed_per_batch && !options_.in_turn},
            options_.pinning};
  }

  engine::Request next_request() override { return run_.progress.next_request(); }

  engine::Request guess_request() override {
    if (wrong_guesses_ >= kMostWrongGuesses) return nullptr;
    try {
      return request_from(guess_);
    } catch (const std::exception& error) {
      stop_guessing(error.what());
      return nullptr;
    }
  }

 private:
  // The last batches of a loader are dropped after its last next().
  struct FenceAtEnd {
    FenceAtEnd() = default;
    FenceAtEnd(const FenceAtEnd&) = delete;
    ~FenceAtEnd() {
      try {
        if (is_main_thread()) engine::DeviceGuard::instance().fence();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the memory stays pinned.
      }
    }
  };

  static void throw_unless_ready(const Supervisor::Event& event) {
    if (event.kind == Kind::kTimeout) throw TimedOut(event.message);
    if (event.kind == Kind::kDeath) throw WorkerDied(event.message);
    if (event.kind == Kind::kClosed) throw WorkerDied("this epoch was cut short: begin another");
  }

  bool inputs_have_changed() {
    const std::uint64_t clears = ExampleCache::clears();
    if (std::exchange(cache_clears_, clears) != clears) return true;
    if (!input_logs_ || wrong_guesses_ >= kMostWrongGuesses) return input_logs_.has_value();
    const auto [has_changed, obstacle] = input_logs_->check();
    if (obstacle) stop_guessing(*obstacle);
    return has_changed || obstacle;
  }

  void judge(bool guess_was_right) {
    if (wrong_guesses_ >= kMostWrongGuesses) return;
    wrong_guesses_ = guess_was_right ? 0 : wrong_guesses_ + 1;
    if (wrong_guesses_ == kMostWrongGuesses) {
      stop_guessing("a copy of its sampler gave other indices 3 times");
    }
  }

  void stop_guessing(const std::string& reason) {
    wrong_guesses_ = kMostWrongGuesses;
    warn("prefetch_next_epoch is now off for this loader: " + reason);
  }

  Run& run_;
  const Loader::Options& options_;
  std::optional<InputLogs> input_logs_;  // It outlasts the workers, which open it by its handle.
  ProcessLauncher launcher_;
  FenceAtEnd fence_;  // Before the supervisor, so that it comes after the end of the epoch.
  Supervisor supervisor_;
  engine::LoopClock clock_;
  bool has_begun_ = false;
  Loader::Sampler guess_;
  int wrong_guesses_ = 0;  // In a row.
  std::uint64_t cache_clears_ = 0;
};

}  // namespace

std::unique_ptr<Runner> run_on_workers(Run& run, Recipe recipe) {
  return std::make_unique<WorkerRunner>(run, std::move(recipe));
}

}  // namespace ringloader::detail
