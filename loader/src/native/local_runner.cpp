#include "ringloader/pipeline/local_clock.hpp"
#include "runner.hpp"

namespace ringloader::detail {
namespace {

class LocalRunner : public Runner {
 public:
  LocalRunner(Run& run, const Recipe& recipe) : run_(run), source_(recipe.make()) {}

  void begin_epoch(Loader::Sampler /*guess*/) override {
    seeds_ = run_.progress.seeds();
    clock_.emplace(run_.history, nullptr, /*loads_on_threads=*/false);
    source_->begin_epoch();
  }

  std::optional<Reader> next() override {
    engine::LocalClock& clock = clock_.value();
    clock.enter();
    const std::uint64_t number = run_.progress.next_number();
    const engine::Request request = run_.progress.next_request();
    if (!request) return std::nullopt;
    run_.progress.delivered(number);  // An exception takes the batch's place.

    clock.begin_batch();
    engine::Payload keys = engine::unflatten(*request);
    if (seeds_) source_->seed(seeds_->of(run_.progress.numbering().own_number(number), keys.body));
    Reader reader(std::move(keys));
    Writer batch;
    source_->samples().begin_batch(clock, run_.options.max_bad_samples > 0);
    if (!source_->load(reader, batch)) return std::nullopt;
    clock.leave([&]() -> const engine::Request& { return request; });
    run_.budget.admit(source_->samples().left_out());
    return Reader(engine::unflatten(engine::flatten(batch.encoder().finish())));
  }

 private:
  Run& run_;
  std::unique_ptr<Source> source_;
  std::optional<engine::BatchSeeds> seeds_;
  std::optional<engine::LocalClock> clock_;
};

}  // namespace

std::unique_ptr<Runner> run_in_the_loop(Run& run, const Recipe& recipe) {
  return std::make_unique<LocalRunner>(run, recipe);
}

}  // namespace ringloader::detail
