#pragma once

#include <memory>
#include <vector>

#include "ringloader/batch/bytes.hpp"
#include "ringloader/batch/encoder.hpp"

namespace ringloader::ipc {
class HandleQueue;
}

namespace ringloader::engine {

class Lease;

/// Every storage starts on a multiple of this, as torch's own do.
inline constexpr std::size_t kAlignment = 64;
/// A smaller storage is copied out of its slot, so that keeping it holds no part of the ring.
inline constexpr std::size_t kLeastLeased = std::size_t{16} << 10;

/// Memory of exact size that stays intact for as long as `owner` is held.
struct Storage {
  std::byte* data = nullptr;
  std::size_t size = 0;
  std::shared_ptr<void> owner;
  Lease* lease = nullptr;  ///< The owner, if the memory is in the ring.
  bool is_tensor = false;
  bool staged = false;  ///< The owner is what the front end's pinned allocator gave.

  static Storage on_heap(std::size_t size);
  static Storage copy_of(ByteSpan bytes);
};

/// A batch as it arrives.
struct Payload {
  Bytes body;
  std::vector<Storage> storages;
  std::shared_ptr<ipc::HandleQueue> handles{};  ///< Those that the body refers to, if any.
  std::shared_ptr<void> built{};  ///< The front end's object for it, if the pin thread made that.

  std::size_t size() const;
};

/// A draft as one run of bytes, the form in which requests go to workers.
Bytes flatten(const Draft& draft);
Payload unflatten(ByteSpan bytes);

}  // namespace ringloader::engine
