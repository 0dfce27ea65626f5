#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace ringloader::engine {

using Bytes = std::vector<std::byte>;
using ByteSpan = std::span<const std::byte>;

/// What a worker sent makes no sense. A crashing process can scribble on shared memory.
class CorruptBatch : public std::runtime_error {
 public:
  explicit CorruptBatch(const std::string& detail)
      : std::runtime_error("ringloader received a corrupt batch from a worker: " + detail) {}
};

/// Appends plain values, in this machine's byte order.
class ByteWriter {
 public:
  /// Most of what is written is short, and growing to this size would take several allocations.
  ByteWriter() { bytes_.reserve(256); }

  template <typename T>
  void put(const T& value) {
    put_all(std::span<const T>(&value, 1));
  }

  template <typename T>
  void put_all(std::span<const T> values) {
    static_assert(std::is_trivially_copyable_v<T>);
    const std::size_t end = bytes_.size();
    bytes_.resize(end + values.size_bytes());
    if (!values.empty()) std::memcpy(&bytes_[end], values.data(), values.size_bytes());
  }

  /// A count, then the values.
  template <typename T>
  void put_counted(std::span<const T> values) {
    put<std::uint64_t>(values.size());
    put_all(values);
  }

  Bytes& bytes() { return bytes_; }

 private:
  Bytes bytes_;
};

/// Reads what ByteWriter wrote, and never past the end.
class ByteReader {
 public:
  explicit ByteReader(ByteSpan bytes) : rest_(bytes) {}

  template <typename T>
  T get() {
    T value{};
    std::memcpy(&value, take(1, sizeof value).data(), sizeof value);
    return value;
  }

  template <typename T>
  std::vector<T> get_counted() {
    const ByteSpan raw = take(get<std::uint64_t>(), sizeof(T));
    std::vector<T> values(raw.size() / sizeof(T));
    if (!raw.empty()) std::memcpy(values.data(), raw.data(), raw.size());
    return values;
  }

  ByteSpan take(std::uint64_t count, std::size_t size_of_each = 1) {
    if (count > rest_.size() / size_of_each) throw CorruptBatch("it ends too soon");
    const ByteSpan taken = rest_.first(count * size_of_each);
    rest_ = rest_.subspan(taken.size());
    return taken;
  }

  std::size_t left() const { return rest_.size(); }

 private:
  ByteSpan rest_;
};

}  // namespace ringloader::engine
