// The supervisor on real workers, under a front end that follows a script.
#include "ringloader/supervisor/supervisor.hpp"

#include <deque>

#include "native/launchers.hpp"
#include "native/serve.hpp"
#include "support/support.hpp"

namespace ringloader::test::scripted {
namespace {

using engine::Supervisor;
using Kind = Supervisor::Event::Kind;
using Numbers = std::vector<std::int64_t>;

constexpr std::int64_t kFatal = -1;

class Echo : public Source {
  bool load(Reader& request, Writer& batch) override {
    const auto number = request.read<std::int64_t>();
    if (number == kFatal) kill_process(ipc::this_process());
    batch.write(number);
    return true;
  }
};

const SourceFactory<> echo("echo", [] { return std::make_unique<Echo>(); });

struct Interrupt {};

class Script : public engine::FrontEnd {
 public:
  static constexpr std::size_t kWorkers = 2;

  std::deque<std::int64_t> requests, guesses;
  std::vector<std::string> warnings;
  std::function<void()> before_request = [] {};
  std::function<void()> before_warning = [] {};

  engine::Launcher& launcher() override { return launcher_; }
  engine::Pipeline::Options pipeline_options() override { return {{kWorkers, 4, true, false}, {}}; }
  engine::Request guess_request() override { return take(guesses); }
  std::string describe(const engine::Request& /*request*/) override { return "[its samples]"; }

  engine::Request next_request() override {
    before_request();
    return take(requests);
  }

  void warn(const std::string& text) override {
    before_warning();
    warnings.push_back(text);
  }

 private:
  static engine::Request take(std::deque<std::int64_t>& numbers) {
    if (numbers.empty()) return nullptr;
    engine::Request request = detail::request_of(numbers.front());
    numbers.pop_front();
    return request;
  }

  static Loader::Options options() {
    Loader::Options options;
    options.workers = kWorkers;
    options.start_method = start_methods().front();
    return options;
  }

  detail::ProcessLauncher launcher_{echo(), options()};
};

struct Run {
  Script script;
  Supervisor supervisor{{Script::kWorkers, 1},
                        std::make_shared<engine::SeedPlan>(),
                        std::make_shared<engine::LoaderHistory>()};
  Supervisor::Event last;

  Run() { supervisor.start(script); }

  std::optional<bool> begin(const Numbers& numbers, Supervisor::Epoch epoch = {}) {
    REQUIRE(supervisor.drain(script).kind == Kind::kReady);
    script.requests.assign(numbers.begin(), numbers.end());
    epoch.arguments.assign(Script::kWorkers, detail::request_of(detail::EpochArgument{}));
    epoch.timeout = std::chrono::duration<double>(kPatience).count();
    return supervisor.begin_epoch(script, std::move(epoch));
  }

  Numbers take(std::size_t most = SIZE_MAX) {
    Numbers numbers;
    while (numbers.size() < most && (last = supervisor.next(script)).kind == Kind::kReady) {
      numbers.push_back(Reader(std::move(last.delivery.result.payload)).read<std::int64_t>());
      supervisor.advance(script);
    }
    return numbers;
  }
};

}  // namespace

TEST_CASE("the sampler stays one window ahead, and nothing of an abandoned epoch is delivered") {
  Run run;
  run.begin({0, 1, 2, 3, 4, 5, 6, 7});
  CHECK(run.script.requests.size() == 4);
  CHECK(run.take(2) == Numbers{0, 1});
  CHECK(run.script.requests.size() == 2);
  run.begin({10, 11, 12});
  CHECK(run.take() == Numbers{10, 11, 12});
  CHECK(run.last.kind == Kind::kEnd);
}

TEST_CASE("batches that were loaded ahead are delivered only if the sampler agrees") {
  Run run;
  const Numbers second = GENERATE(Numbers{5, 6, 7}, Numbers{5, 9, 7}, Numbers{5});
  run.script.guesses = {5, 6};
  CHECK_FALSE(run.begin({0, 1, 2}, {.load_ahead = engine::LoadAhead{}}).has_value());
  CHECK(run.take() == Numbers{0, 1, 2});
  CHECK(run.script.guesses.empty());
  CHECK(run.begin(second) == (second == Numbers{5, 6, 7}));
  CHECK(run.take() == second);
}

TEST_CASE("a death goes on being dealt with after the front end has thrown") {
  Run run;
  run.script.before_warning = [thrown = false]() mutable {
    if (!std::exchange(thrown, true)) throw Interrupt{};
  };
  run.begin({kFatal, 1}, {.max_restarts = 10});
  CHECK_THROWS_AS(run.take(), Interrupt);
  CHECK(run.take().empty());
  CHECK(run.last.kind == Kind::kDeath);
  CHECK_THAT(run.last.message, ContainsSubstring("[its samples]"));
  CHECK_FALSE(run.script.warnings.empty());
  CHECK_FALSE(run.supervisor.running());
}

TEST_CASE("the front end may close the supervisor from inside its sampler") {
  Run run;
  run.begin({0, 1, 2, 3, 4, 5});
  run.script.before_request = [&] { run.supervisor.close(Kind::kClosed); };
  CHECK(run.take() == Numbers{0});
  CHECK(run.last.kind == Kind::kClosed);
}

}  // namespace ringloader::test::scripted
