#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "ringloader/ipc/handle.hpp"

namespace ringloader::ipc {

class Mapping;

/// Nameless shared memory. It lives until its last handle and its last mapping are gone, so no
/// death can leak it.
class Segment {
 public:
  /// Memory that is backed from the start.
  static Segment create(std::size_t size);
  /// Room only: a range must be backed before anything touches it.
  static Segment reserve(std::size_t size);
  /// Opens a segment that another process of the same user holds as `native`.
  static Segment open(ProcessId owner, NativeHandle native, std::size_t size);

  Segment(Handle handle, std::size_t size) : handle_(std::move(handle)), size_(size) {}

  const Handle& handle() const { return handle_; }
  std::size_t size() const { return size_; }

  /// Has the OS set memory aside, so that a refusal is an exception here and not a fault later.
  void back(const Mapping& view, std::size_t offset, std::size_t size) const;
  /// Returns a range's memory to the OS. False where only a whole segment can be returned.
  bool give_back(std::size_t offset, std::size_t size) const;
  /// How much memory the OS has set aside.
  std::size_t backed_size(const Mapping& view) const;

 private:
  Handle handle_;
  std::size_t size_;
};

enum class Access { kReadWrite, kReadOnly, kCopyOnWrite };

/// A view of a segment. It may outlive the segment's handle.
class Mapping {
 public:
  explicit Mapping(const Segment& segment, Access access = Access::kReadWrite)
      : Mapping(segment, access, 0, segment.size()) {}
  /// A view of one range, which may begin anywhere.
  Mapping(const Segment& segment, Access access, std::size_t offset, std::size_t size);

  std::byte* data() const { return bytes_.data(); }
  std::size_t size() const { return bytes_.size(); }

  /// Maps the pages of a range in one call, which costs far less than a fault for each.
  void populate(std::size_t offset, std::size_t size) const;

 private:
  std::shared_ptr<void> region_;
  std::span<std::byte> bytes_;
};

/// Copies to and from a reserved segment, which must outlive it. Linux does so with no mapping, and
/// so with no page faults, no page tables and no use of the address space.
class SegmentCopier {
 public:
  explicit SegmentCopier(const Segment& segment);

  /// Backs the range as it writes. A refusal by the OS is an exception.
  void write(std::size_t offset, std::span<const std::byte> bytes) const;
  /// The range must have been written.
  void read(std::size_t offset, std::span<std::byte> target) const;

 private:
  const Segment& segment_;
  std::optional<Mapping> view_;
};

}  // namespace ringloader::ipc
