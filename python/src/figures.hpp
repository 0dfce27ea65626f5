#pragma once

#include "ringloader/diagnosis/figures.hpp"

namespace ringloader::python {

/// Calls `visit(name, field)` for each number, or list of numbers, that the engine has measured.
template <typename Visit>
void for_each_measured(engine::Figures& figures, const Visit& visit) {
  visit("batches", figures.batches);
  visit("bytes", figures.bytes);
  visit("epochs", figures.epochs);
  visit("wait_seconds", figures.wait_seconds);
  visit("device_busy_seconds", figures.device_busy_seconds);
  visit("compute_seconds", figures.compute_seconds);
  visit("start_seconds", figures.start_seconds);
  visit("first_start_seconds", figures.first_start_seconds);
  visit("fetch_seconds", figures.fetch_seconds);
  visit("collate_seconds", figures.collate_seconds);
  visit("send_seconds", figures.send_seconds);
  visit("idle_seconds", figures.idle_seconds);
  visit("sampler_seconds", figures.sampler_seconds);
  visit("cpu_seconds", figures.cpu_seconds);
  visit("starved_seconds", figures.starved_seconds);
  visit("worker_batches", figures.worker_batches);
  visit("first_fetch_seconds", figures.first_fetch_seconds);
  visit("restarts", figures.restarts);
  visit("prefetch_hits", figures.prefetch_hits);
  visit("prefetch_misses", figures.prefetch_misses);
  visit("ring_bytes", figures.ring_bytes);
  visit("ring_bytes_in_use", figures.ring_bytes_in_use);
}

}  // namespace ringloader::python
