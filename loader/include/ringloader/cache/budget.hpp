#pragma once

#include <cstdint>
#include <memory>

#include "ringloader/ipc/segment.hpp"

namespace ringloader::engine {

/// A number of bytes on which several caches draw, in any number of processes.
class Budget {
 public:
  /// The budget of this process's caches that have no limit of their own: half the memory that was
  /// available when the first of those now alive was made.
  static std::shared_ptr<Budget> of_this_process();

  explicit Budget(std::uint64_t limit);
  /// The budget that another process keeps in `segment`.
  explicit Budget(ipc::Segment segment) : segment_(std::move(segment)), view_(segment_) {}

  const ipc::Segment& segment() const { return segment_; }
  std::uint64_t limit() const;

  /// False, and nothing is taken, if too little is left here or on the machine.
  bool take(std::uint64_t size) const;
  void give(std::uint64_t size) const;

 private:
  struct Shared;
  Shared& shared() const;

  ipc::Segment segment_;
  ipc::Mapping view_;
};

}  // namespace ringloader::engine
