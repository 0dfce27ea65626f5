#include "devices.hpp"

#include <cstring>

namespace stand_in {

bool Point::passed() const {
  return stream->finished >= count;
}

void Point::reach() const {
  for (; !passed(); ++stream->finished) {
    const Operation& next = stream->queue.front();
    for (const Point& earlier : next.after) earlier.reach();
    if (next.size > 0) {
      std::memcpy(next.target, next.staging.empty() ? next.source : next.staging.data(), next.size);
    }
    stream->queue.pop_front();
  }
}

std::vector<Point> Device::ends() {
  std::vector<Point> points;
  for (Stream& stream : streams) {
    if (!stream.queue.empty()) points.push_back(stream.end());
  }
  return points;
}

Memory Machine::kind_of(const std::byte* start, std::size_t size) const {
  auto range = ranges.upper_bound(start);
  if (range == ranges.begin()) return Memory::kPageable;
  --range;
  return start + size <= range->first + range->second.size ? range->second.kind : Memory::kPageable;
}

void Machine::synchronize() {
  for (Device& device : devices) {
    for (const Point& end : device.ends()) end.reach();
  }
}

int Machine::violate(Error error) {
  ++violations;
  return error;
}

Machine& machine() {
  static auto* const instance = new Machine;  // Threads may call while the program exits.
  return *instance;
}

int& capture_mode() {
  thread_local int mode = 0;
  return mode;
}

// What tests call.
extern "C" {

/// Queues a copy, as cudaMemcpyAsync does. Returns 0 if the source is not inside one registration.
int stand_in_copy(int index, std::byte* target, const std::byte* source, std::size_t size) {
  const std::scoped_lock lock(machine().mutex);
  if (machine().kind_of(source, size) != Memory::kRegistered) return 0;
  Device& device = machine().devices.at(index);
  device.active = true;
  device.streams.front().queue.push_back({target, source, size, {}, {}});
  return 1;
}

void stand_in_synchronize() {
  const std::scoped_lock lock(machine().mutex);
  machine().synchronize();
}

void stand_in_behave(int refuses, int blind, int capturing, int busy) {
  const std::scoped_lock lock(machine().mutex);
  machine().refuses = refuses != 0;
  machine().blind = blind != 0;
  machine().capturing = capturing != 0;
  machine().busy = busy != 0;
}

void stand_in_long_kernel(int running) {
  const std::scoped_lock lock(machine().mutex);
  machine().long_kernel = running != 0;
  machine().long_kernel_ended.notify_all();
}

int stand_in_waiting_threads() {
  const std::scoped_lock lock(machine().mutex);
  return machine().waiting_threads;
}

int stand_in_violations() {
  const std::scoped_lock lock(machine().mutex);
  return machine().violations;
}

int stand_in_registrations() {
  const std::scoped_lock lock(machine().mutex);
  return machine().registrations;
}

int stand_in_pageable_copies() {
  const std::scoped_lock lock(machine().mutex);
  return machine().pageable_copies;
}

int stand_in_is_active(int index) {
  const std::scoped_lock lock(machine().mutex);
  return machine().devices.at(index).active ? 1 : 0;
}

int stand_in_is_registered(const std::byte* address) {
  const std::scoped_lock lock(machine().mutex);
  return machine().kind_of(address, 1) == Memory::kRegistered ? 1 : 0;
}

std::size_t stand_in_registered_bytes() {
  const std::scoped_lock lock(machine().mutex);
  std::size_t total = 0;
  for (const auto& [start, range] : machine().ranges) {
    if (range.kind == Memory::kRegistered) total += range.size;
  }
  return total;
}
}

}  // namespace stand_in
