// A cached example is loaded again if a file that it came from has changed. It needs Linux.
#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <future>

#include "ringloader/ipc/this_process.hpp"
#include "ringloader/native/example_cache.hpp"
#include "support/support.hpp"

using namespace ringloader;
using detail::ExampleCache;

namespace {

constexpr std::uint64_t kLetterCount = 26;

// Example `index` is the letter in the file of that name.
struct Letters {
  Letters() {
    std::filesystem::create_directory(folder);
    for (std::uint64_t index = 0; index < kLetterCount; ++index) put(index, 'a');
  }
  Letters(const Letters&) = delete;
  ~Letters() {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }

  std::filesystem::path path(std::uint64_t index) const { return folder / std::to_string(index); }
  void put(std::uint64_t index, char letter) const { std::ofstream(path(index)) << letter; }
  char read(std::uint64_t index) const {
    char letter = '?';
    std::ifstream(path(index)) >> letter;
    return letter;
  }

  // With no checks, only its sources can show that a record is out of date.
  ExampleCache cache(bool is_on_disk) const {
    return ExampleCache({.length = kLetterCount,
                         .directory = is_on_disk ? folder / "cache" : "",
                         .key = is_on_disk ? "letters" : "",
                         .check = false,
                         .warn = [](const std::string& text) { FAIL(text); }});
  }

  std::filesystem::path folder = std::filesystem::temp_directory_path() /
                                 ("ringloader-letters-" + std::to_string(ipc::this_process()));
};

char get_letter(const ExampleCache& cache, std::uint64_t index, std::function<char()> read) {
  struct Entry : ExampleCache::Entry {
    void load() override { letter = read(); }
    void write(Writer& writer) override { writer.write(letter); }
    engine::Bytes values_of(engine::Payload example) override { return example.body; }
    std::uint64_t random_state() override { return 0; }

    std::function<char()> read;
    char letter = '?';
  } entry;
  entry.read = std::move(read);
  return Reader(cache.get(index, entry).value()).read<char>();
}

}  // namespace

TEST_CASE("only the example whose file was written again is loaded again") {
  const Letters letters;
  const ExampleCache cache = letters.cache(GENERATE(false, true));
  const auto half = [&](std::uint64_t first) {
    std::string text;
    for (std::uint64_t index = first; index < first + (kLetterCount / 2); ++index) {
      text += get_letter(cache, index, [&] { return letters.read(index); });
    }
    return text;
  };
  const auto epoch = [&] {
    auto second = std::async(std::launch::async, half, kLetterCount / 2);
    const std::string first = half(0);
    return first + second.get();
  };
  std::string expected(kLetterCount, 'a');
  CHECK(epoch() == expected);
  letters.put(20, expected[20] = 'b');
  CHECK(epoch() == expected);
  CHECK(cache.info().misses == kLetterCount + 1);
}

TEST_CASE("an example's sources include those of a helper thread, a held file and an inner cache") {
  const Letters letters;
  const bool is_on_disk = GENERATE(false, true);
  const ExampleCache cache = letters.cache(is_on_disk), inner = letters.cache(false);
  const ipc::Handle held(::open(letters.path(0).c_str(), O_RDONLY));
  const auto plain = [&] { return letters.read(0); };
  const std::array<std::function<char()>, 3> ways{
      [&] { return std::async(std::launch::async, plain).get(); },
      [&] {
        char letter = '?';
        return ::pread(static_cast<int>(held.native()), &letter, 1, 0) == 1 ? letter : '!';
      },
      [&] { return get_letter(inner, 0, plain); }};
  CHECK(get_letter(inner, 0, plain) == 'a');
  for (const char letter : {'a', 'b', 'c'}) {
    if (letter != 'a') letters.put(0, letter);
    for (std::uint64_t index = 0; index < 2 * ways.size(); ++index) {
      CHECK(get_letter(cache, index / 2, ways.at(index / 2)) == letter);
    }
  }
  CHECK(cache.info().hits == 3 * ways.size());
}

TEST_CASE("a later run notices a file that was written again, and one that has appeared") {
  const Letters letters;
  const auto run = [&] {
    return get_letter(letters.cache(true), 0, [&] { return letters.read(0); });
  };
  std::filesystem::remove(letters.path(0));
  CHECK(run() == '?');
  for (const char letter : {'b', 'c'}) {
    letters.put(0, letter);
    CHECK(run() == letter);
  }
}
