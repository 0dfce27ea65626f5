#include "ringloader/diagnosis/diagnosis.hpp"

#include "ringloader/pipeline/device_queue.hpp"
#include "support/support.hpp"

using namespace ringloader::engine;

namespace {

// The loop waits for 3 s of computing in the dataset, and takes 1 s for its own steps.
Figures figures_without_workers() {
  Figures figures;
  figures.batches = 100;
  figures.epochs = 1;
  figures.wait_seconds = figures.fetch_seconds = figures.cpu_seconds = 3;
  figures.compute_seconds = 1;
  figures.has_workers = false;
  figures.cores = 8;
  return figures;
}

struct ScriptedQueue : DeviceQueue {
  bool is_busy = true;
  std::optional<Duration> idle;
  int questions = 0;

  bool mark_end() override {
    ++questions;
    return is_busy;
  }
  bool mark_if_drained() override { return idle.has_value(); }
  std::optional<Duration> idle_time() override { return idle; }
};

}  // namespace

TEST_CASE("a loader without workers is advised as many as its loop needs and its cores allow") {
  Figures figures = figures_without_workers();
  CHECK(diagnose(figures).workers == 4U);
  figures.cores = 2;
  CHECK(diagnose(figures).workers == 2U);
  figures.cpu_seconds = 0.1;
  CHECK(diagnose(figures).cause == Cause::kStorage);
  CHECK(diagnose(figures).workers == 4U);
  figures.batches = 1'000'000;
  CHECK(diagnose(figures).cause == Cause::kCheapBatches);
  CHECK(diagnose(figures).workers == 0U);
}

TEST_CASE("waiting while the device is busy holds nothing back") {
  Figures figures = figures_without_workers();
  figures.device_busy_seconds = 2;
  CHECK(diagnose(figures).finding.starts_with("The loader holds the loop back, for 25% of"));
  CHECK(diagnose(figures).workers == 2U);
  figures.device_busy_seconds = 3;
  CHECK(diagnose(figures).cause == Cause::kNone);
  CHECK(to_text(table_of(figures)).starts_with("delivered  100 batches, without workers\nloop  "));
}

TEST_CASE("only the busy part of a wait is booked, and short waits ask the device nothing") {
  const auto queue = std::make_shared<ScriptedQueue>();
  DeviceWatch watch(queue);
  LoaderHistory history;
  const auto wait = [&](std::chrono::microseconds time) {
    watch.begin_wait();
    watch.end_wait(time, history);
    watch.settle(history);
    return history.stats().device_busy / 1000;
  };
  CHECK(wait(std::chrono::microseconds(1000)) == 1000U);
  queue->idle = std::chrono::microseconds(300);
  CHECK(wait(std::chrono::microseconds(1000)) == 1700U);
  queue->is_busy = false;
  CHECK(wait(std::chrono::microseconds(1000)) == 1700U);
  for (int batch = 0; batch < 100; ++batch) wait(std::chrono::microseconds(10));
  CHECK(queue->questions < 10);
}
