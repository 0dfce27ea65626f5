#include "progress.hpp"

#include "ringloader/cache/checksum.hpp"
#include "ringloader/supervisor/seeds.hpp"

namespace ringloader::detail {

engine::Request request_from(const Loader::Sampler& sampler) {
  Writer request;
  if (!sampler(request)) return nullptr;
  return std::make_shared<const engine::Bytes>(engine::flatten(request.encoder().finish()));
}

LoaderPosition Progress::position() const {
  LoaderPosition position = position_;
  if (!position.in_epoch) return position;
  for (const auto& [number, request] : pending_) {
    position.pending.emplace(numbering_.own_number(number), *request);
  }
  return position;
}

void Progress::resume(LoaderPosition position) {
  auto pending = std::exchange(position.pending, {});
  if ((!pending.empty() && pending.rbegin()->first >= position.requests) ||
      (position.in_epoch && position.epochs == 0)) {
    throw std::invalid_argument("the position's `pending`, `requests` and `epochs` do not agree");
  }
  position.seed_per_batch = position.seed_per_batch || position_.seed_per_batch;
  position_ = std::move(position);
  numbering_ = {.first = position_.requests - pending.size()};
  pending_.clear();
  for (auto& [number, request] : pending) {
    pending_.emplace(numbering_.first + numbering_.own.size(),
                     std::make_shared<const engine::Bytes>(std::move(request)));
    numbering_.own.push_back(number);
  }
  is_resuming_ = true;
}

void Progress::begin_epoch(Loader::Sampler sampler, const std::function<void()>& reset) {
  if (!position_.in_epoch) {
    if (reset) reset();
    ++position_.epochs;
    position_.in_epoch = true;
    position_.requests = position_.checksum = 0;
    pending_.clear();
    numbering_ = {};
  }
  is_resuming_ = false;
  next_number_ = numbering_.first;
  sampler_ = std::move(sampler);
}

std::optional<engine::BatchSeeds> Progress::seeds(std::uint64_t epochs_ahead) const {
  if (!position_.seed_per_batch) return std::nullopt;
  const engine::SeedPlan plan{position_.seed, position_.epochs - 1 + epochs_ahead};
  return plan.peek_epoch(engine::has_several_ranks());
}

engine::Request Progress::next_request() {
  if (next_number_ < position_.requests) return pending_.at(next_number_++);
  engine::Request request = request_from(sampler_);
  if (!request) return nullptr;
  position_.checksum = engine::checksum(*request, position_.checksum);
  ++position_.requests;
  pending_.emplace_hint(pending_.end(), next_number_++, request);
  return request;
}

}  // namespace ringloader::detail
