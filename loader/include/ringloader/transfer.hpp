// How C++ values cross between processes.
//
// Numbers, enums, strings and Buffers cross as they are, and so do vectors, maps, optionals,
// pairs, tuples and arrays of what crosses. A type of your own needs a default constructor and
// Fields.
#pragma once

#include <concepts>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "ringloader/batch/decoder.hpp"
#include "ringloader/batch/encoder.hpp"

namespace ringloader {

namespace engine {
class Slot;
}

/// Specialise this for a type of your own:
///
///     template <>
///     struct ringloader::Fields<Detections> {
///       static auto of(Detections& batch) { return std::tie(batch.images, batch.boxes); }
///     };
template <typename T>
struct Fields;

/// Bytes that stay intact for as long as any copy of the buffer lives.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(engine::Storage memory) : memory_(std::move(memory)) {}

  std::byte* data() const { return memory_.data; }
  std::size_t size() const { return memory_.size; }

 private:
  engine::Storage memory_;
};

namespace detail {

/// How a value with no parts is written and read.
template <typename T>
struct Leaf;

template <typename T, template <typename...> typename Template>
inline constexpr bool is_a = false;
template <template <typename...> typename Template, typename... Args>
inline constexpr bool is_a<Template<Args...>, Template> = true;

template <typename T>
concept HasFields = requires(T& value) { Fields<T>::of(value); };
template <typename T>
concept IsLeaf = requires { sizeof(Leaf<T>); };
template <typename T>
concept MapLike = requires { typename T::mapped_type; };
template <typename T>
concept TupleLike = requires { std::tuple_size<T>::value; };

/// Calls `visit` on each leaf of `value`, and on each length, which `visit` may change.
template <typename T, typename Visit>
void walk(T& value, Visit& visit) {
  const auto walk_all = [&](auto&... parts) { (walk(parts, visit), ...); };
  if constexpr (HasFields<T>) {
    std::apply(walk_all, Fields<T>::of(value));
  } else if constexpr (IsLeaf<T>) {
    visit(value);
  } else if constexpr (is_a<T, std::vector>) {
    value.resize(visit.length(value.size()));
    for (auto& item : value) walk(item, visit);
  } else if constexpr (MapLike<T>) {
    std::vector<std::pair<typename T::key_type, typename T::mapped_type>> entries(
        std::move_iterator(value.begin()), std::move_iterator(value.end()));
    walk(entries, visit);
    value = T(std::move_iterator(entries.begin()), std::move_iterator(entries.end()));
  } else if constexpr (is_a<T, std::optional>) {
    if (visit.length(value ? 1 : 0) > 0) walk(value ? *value : value.emplace(), visit);
  } else {
    static_assert(TupleLike<T>, "this type cannot cross processes: specialise ringloader::Fields");
    std::apply(walk_all, value);
  }
}

}  // namespace detail

/// Writes the values of a batch, or of a request for one.
class Writer {
 public:
  explicit Writer(engine::Slot* slot = nullptr) : slot_(slot) {}
  explicit Writer(engine::Mode mode) : slot_(nullptr), encoder_(mode) {}

  /// Memory to fill and then write(). In a worker it lies in the ring, and is sent with no copy.
  Buffer claim(std::size_t size);

  template <typename T>
  void write(T value) {
    Visit visit{*this};
    detail::walk(hold(std::move(value)), visit);
  }

  /// Keeps `value` for as long as the encoder points into it.
  template <typename T>
  T& hold(T value) {
    auto held = std::make_shared<T>(std::move(value));
    held_.push_back(held);
    return *held;
  }
  engine::Encoder& encoder() { return encoder_; }

 private:
  struct Visit {
    Writer& writer;

    template <typename T>
    void operator()(const T& leaf) const {
      detail::Leaf<T>::write(writer, leaf);
    }
    std::size_t length(std::size_t count) const {
      writer.encoder_.counted(engine::Tag::kList, count);
      return count;
    }
  };

  engine::Slot* slot_;
  engine::Encoder encoder_;
  std::vector<std::shared_ptr<void>> held_;
};

/// Reads values in the order, and of the types, in which they were written.
class Reader {
 public:
  explicit Reader(engine::Payload payload)
      : payload_(std::make_unique<engine::Payload>(std::move(payload))), decoder_(*payload_) {}

  template <typename T>
  T read() {
    T value{};
    Visit visit{decoder_};
    detail::walk(value, visit);
    return value;
  }

 private:
  struct Visit {
    engine::Decoder& decoder;

    template <typename T>
    void operator()(T& leaf) const {
      leaf = detail::Leaf<T>::read(decoder);
    }
    std::size_t length(std::size_t /*unread*/) const {
      decoder.expect(engine::Tag::kList);
      return decoder.length();
    }
  };

  std::unique_ptr<engine::Payload> payload_;
  engine::Decoder decoder_;
};

namespace detail {

template <typename T>
concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <Number T>
struct Leaf<T> {
  static void write(Writer& writer, const T& value) {
    writer.encoder().blob(engine::Tag::kBytes, std::as_bytes(std::span(&value, 1)));
  }
  static T read(engine::Decoder& decoder) {
    decoder.expect(engine::Tag::kBytes);
    return engine::ByteReader(decoder.blob()).get<T>();
  }
};

/// Vectors of integers, which is what samplers give. Error messages quote them.
template <std::integral T>
struct Leaf<std::vector<T>> {
  static void write(Writer& writer, const std::vector<T>& values) {
    writer.encoder().indices(std::vector<std::int64_t>(values.begin(), values.end()));
  }
  static std::vector<T> read(engine::Decoder& decoder) {
    decoder.expect(engine::Tag::kIndices);
    const std::vector<std::int64_t> values = decoder.indices();
    return {values.begin(), values.end()};
  }
};

template <>
struct Leaf<std::string> {
  static void write(Writer& writer, const std::string& text);
  static std::string read(engine::Decoder& decoder);
};

template <>
struct Leaf<Buffer> {
  static void write(Writer& writer, const Buffer& buffer);
  static Buffer read(engine::Decoder& decoder);
};

}  // namespace detail
}  // namespace ringloader
