// Batches that were loaded ahead are dropped if what they read has changed. It needs Linux.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

#include "loader/patterns.hpp"

using namespace ringloader;
using namespace ringloader::test;

namespace {

enum class Route { kOpened, kHeld, kMapped, kTested, kListed };

// The first letter of a file. With kTested, it is the letter of the file's length, and with
// kListed, that of the number of entries under a folder.
class Letter : public Source {
 public:
  Letter(std::string path, Route route) : path_(std::move(path)), route_(route) {
    if (route == Route::kHeld || route == Route::kMapped) file_ = ::open(path_.c_str(), O_RDWR);
    if (route != Route::kMapped) return;
    mapped_ = static_cast<char*>(::mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0));
    ::close(file_);
  }
  Letter(const Letter&) = delete;
  ~Letter() override {
    if (route_ == Route::kHeld) ::close(file_);
    if (route_ == Route::kMapped) ::munmap(mapped_, 1);
  }

  void set(char letter) {
    if (route_ == Route::kMapped) {
      *mapped_ = letter;
    } else {
      std::ofstream(path_, std::ios::in) << std::string(letter - 'a' + 1, letter);
    }
  }

  // The request names a file in which the loads are counted.
  bool load(Reader& request, Writer& batch) override {
    char letter = route_ == Route::kMapped ? *mapped_ : '?';
    if (route_ == Route::kTested) letter = "?ab"[std::filesystem::file_size(path_)];
    if (route_ == Route::kListed) {
      letter = "?ab"[std::distance(std::filesystem::recursive_directory_iterator(path_), {})];
    }
    if (route_ == Route::kOpened) std::ifstream(path_) >> letter;
    if (route_ == Route::kHeld && ::pread(file_, &letter, 1, 0) != 1) return false;
    batch.write(letter);
    std::ofstream(request.read<std::string>(), std::ios::app) << '.';
    return true;
  }

 private:
  std::string path_;
  Route route_;
  int file_ = -1;
  char* mapped_ = nullptr;
};

const SourceFactory<std::string, Route> kLetter("letter", [](std::string path, Route route) {
  return std::make_unique<Letter>(std::move(path), route);
});

struct LetterEpochs {
  LetterEpochs() {
    std::ofstream(path) << 'a';
    options.workers = 2;
    options.seed_per_batch = true;
    options.warn = [this](const std::string& text) { warnings += text; };
  }
  LetterEpochs(const LetterEpochs&) = delete;
  ~LetterEpochs() {
    std::filesystem::remove(path);
    std::filesystem::remove(count);
    std::filesystem::remove_all(folder);
  }

  std::string run(Loader& loader) const {
    const auto six = [&] {
      return [this, left = 6](Writer& request) mutable {
        request.write(count);
        return left-- > 0;
      };
    };
    loader.begin_epoch(six(), {}, six());
    std::string letters;
    while (auto batch = loader.next()) letters += batch->read<char>();
    return letters;
  }

  void await_loads(std::size_t loads) const {
    REQUIRE(eventually([&] { return std::filesystem::file_size(count) >= loads; }));
  }

  const std::string path = "letter-" + std::to_string(ipc::this_process());
  const std::string count = path + ".loads";
  const std::filesystem::path folder = path + ".folder";
  Loader::Options options = options_for(start_methods().front());
  std::string warnings;
};

}  // namespace

TEST_CASE_METHOD(LetterEpochs, "batches that were loaded ahead are dropped only after a change") {
  options.start_method = GENERATE(from_range(start_methods()));
  const Route route = GENERATE(Route::kOpened, Route::kHeld, Route::kMapped, Route::kTested);
  Loader loader(kLetter(path, route), options);
  Letter ours(path, route);
  CHECK(run(loader) == "aaaaaa");
  await_loads(6 + 4);
  CHECK(run(loader) == "aaaaaa");
  CHECK(loader.stats().prefetch_hits == 1);
  await_loads(12 + 4);
  ours.set('b');
  CHECK(run(loader) == "bbbbbb");
  await_loads(16 + 6 + 4);
  CHECK(run(loader) == "bbbbbb");
  CHECK(loader.stats().prefetch_hits == 2);
  CHECK(warnings.empty());
}

TEST_CASE_METHOD(LetterEpochs, "nothing is loaded ahead from memory that the loop cannot check") {
  Loader loader(kLetter(path, Route::kMapped), options);
  run(loader);
  await_loads(6 + 4);
  Letter(path, Route::kMapped).set('b');
  CHECK(run(loader) == "bbbbbb");
  CHECK_THAT(warnings, ContainsSubstring("is now off") && ContainsSubstring("shared memory"));
}

TEST_CASE_METHOD(LetterEpochs, "batches that were loaded ahead are dropped after a new file") {
  const std::filesystem::path inner = folder / "inner";
  std::filesystem::create_directories(inner);
  Loader loader(kLetter(folder, Route::kListed), options);
  CHECK(run(loader) == "aaaaaa");
  await_loads(6 + 4);
  std::ofstream(inner / "new").close();
  CHECK(run(loader) == "bbbbbb");
}

TEST_CASE_METHOD(LetterEpochs,
                 "batches that were loaded ahead are dropped after a link has turned") {
  std::filesystem::create_directory(folder);
  std::ofstream(folder / "a") << 'a';
  std::ofstream(folder / "b")
      << 'b';  // Written so soon after, it nearly always has the same times.
  std::filesystem::create_symlink("a", folder / "link");
  Loader loader(kLetter(folder / "link", Route::kOpened), options);
  CHECK(run(loader) == "aaaaaa");
  await_loads(6 + 4);
  std::filesystem::remove(folder / "link");
  std::filesystem::create_symlink("b", folder / "link");
  CHECK(run(loader) == "bbbbbb");
}
