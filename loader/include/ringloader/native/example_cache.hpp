// What ringloader::cached() does, apart from the examples' type.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "ringloader/cache/store.hpp"
#include "ringloader/transfer.hpp"

namespace ringloader {

namespace engine {
class DiskStore;
}

/// A dataset under cached() has given two different examples for one index.
class RandomExamples : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

namespace detail {

/// Keeps examples in shared memory or in a directory, and checks that doing so changes none. A
/// record holds while the files that its load used are unchanged. What else a C++ dataset depends
/// on cannot be seen, so examples are loaded again and compared. Any number of threads and
/// processes may use one cache.
class ExampleCache {
 public:
  struct Options {
    std::uint64_t length = 0;
    std::optional<std::uint64_t> max_bytes;
    std::filesystem::path directory;  ///< Without one, the examples are kept in memory.
    std::string key;
    bool check = true;
    void (*warn)(const std::string& text) = nullptr;
  };

  /// One example of the dataset.
  class Entry {
   public:
    virtual ~Entry() = default;

    virtual void load() = 0;
    /// Writes what was loaded last. It throws if that cannot be stored.
    virtual void write(Writer& writer) = 0;
    /// Bytes that are equal for examples of equal values, however those lie in memory.
    virtual engine::Bytes values_of(engine::Payload example) = 0;
    /// A number that changes with each draw from the global generator.
    virtual std::uint64_t random_state() = 0;
  };

  /// A directory that cannot be used is an error. Memory that the OS refuses is only a warning.
  explicit ExampleCache(Options options);

  /// A private copy of the example. Nothing if it cannot be stored: the entry has then loaded it.
  std::optional<engine::Payload> get(std::uint64_t index, Entry& entry) const;
  CacheInfo info() const;
  void clear() const;
  /// How often this process has cleared any cache.
  static std::uint64_t clears();

 private:
  struct Loaded;

  std::optional<engine::Payload> find(std::uint64_t index) const;
  bool passes_spot_check(std::uint64_t index, const engine::Payload& hit, Entry& entry) const;
  std::optional<engine::Payload> miss(std::uint64_t index, Entry& entry) const;
  std::optional<Loaded> load(std::uint64_t index, Entry& entry) const;
  void drop_records() const;
  void warn_once(const std::string& text) const;

  Options options_;
  std::shared_ptr<engine::Store> store_;  // With a directory it only counts. Null if refused.
  std::shared_ptr<engine::DiskStore> disk_;
};

}  // namespace detail
}  // namespace ringloader
