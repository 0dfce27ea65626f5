#include "ringloader/pipeline/scheduler.hpp"

namespace ringloader::engine {
namespace {

bool is_exhausted(const Result& result) {
  return result.status == Status::kExhausted && !result.failure;
}

}  // namespace

void Scheduler::begin_epoch(std::uint64_t first_number, std::size_t first_worker) {
  loads_.assign(options_.workers, {});
  active_ = options_.workers;
  turn_ = first_worker % options_.workers;
  credits_ = options_.window;
  next_number_ = next_to_assign_ = first_number;
}

bool Scheduler::take_credit() {
  if (credits_ == 0) return false;
  --credits_;
  return true;
}

void Scheduler::add(Request request) {
  if (active_ > 0) batches_.emplace_hint(batches_.end(), next_number_++, Batch{std::move(request)});
}

bool Scheduler::accepts(const WorkerLoad& load) const {
  if (load.exhausted) return false;
  if (options_.any_worker) return load.unfinished == 0;
  return options_.in_order || load.undelivered * active_ < options_.window;
}

std::optional<Scheduler::Assignment> Scheduler::assign() {
  if (next_to_assign_ == next_number_) return std::nullopt;
  for (std::size_t tried = 0; tried < loads_.size(); ++tried) {
    const std::size_t worker = std::exchange(turn_, (turn_ + 1) % loads_.size());
    WorkerLoad& load = loads_[worker];
    if (!accepts(load)) continue;
    ++load.unfinished;
    ++load.undelivered;
    Batch& batch = batches_.at(next_to_assign_);
    batch.worker = worker;
    return Assignment{worker, next_to_assign_++, batch.request};
  }
  return std::nullopt;
}

void Scheduler::complete(std::size_t worker, Result result) {
  const std::uint64_t number = result.batch.value().number;
  const bool exhausted = is_exhausted(result);
  WorkerLoad& load = loads_[worker];
  --load.unfinished;
  batches_.at(number).result = std::move(result);
  if (!options_.in_order) arrivals_.push_back(number);
  if (!exhausted) return;
  // The worker leaves the rotation, and the others are asked in its place.
  if (!std::exchange(load.exhausted, true)) --active_;
  if (active_ > 0) {
    ++credits_;
  } else {
    batches_.erase(batches_.lower_bound(next_to_assign_), batches_.end());
    next_number_ = next_to_assign_;
  }
}

std::optional<Scheduler::Delivery> Scheduler::deliver() {
  auto entry = batches_.begin();
  if (!options_.in_order) {
    if (arrivals_.empty()) return std::nullopt;
    entry = batches_.find(arrivals_.front());
    arrivals_.pop_front();
  }
  if (entry == batches_.end()) return std::nullopt;
  auto& [request, worker, result] = entry->second;
  if (!result || !worker) return std::nullopt;
  Delivery delivery{*worker, std::move(request), std::move(*result)};
  batches_.erase(entry);
  --loads_[delivery.worker].undelivered;
  if (!is_exhausted(delivery.result)) ++credits_;
  return delivery;
}

std::optional<std::size_t> Scheduler::awaited() const {
  if (!options_.in_order || batches_.empty()) return std::nullopt;
  return batches_.begin()->second.worker;
}

std::vector<Scheduler::Assignment> Scheduler::unfinished(std::size_t worker) const {
  std::vector<Assignment> assignments;
  for (const auto& [number, batch] : batches_) {
    if (batch.worker == worker && !batch.result) {
      assignments.push_back({worker, number, batch.request});
    }
  }
  return assignments;
}

}  // namespace ringloader::engine
