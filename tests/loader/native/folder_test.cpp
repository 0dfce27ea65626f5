// tests/python/images/test_cpp_folder.py holds the pixels to torchvision's.
#include "ringloader/image/folder.hpp"

#include <cmath>
#include <fstream>
#include <random>

#include "ringloader/image/jpeg.hpp"
#include "support/support.hpp"

using namespace ringloader;
using namespace ringloader::test;

namespace {

namespace fs = std::filesystem;

struct PlainDraws : image::Draws {
  float uniform(double low, double high) override {
    return static_cast<float>(std::uniform_real_distribution(low, high)(bits));
  }
  int up_to(int largest) override { return std::uniform_int_distribution(0, largest)(bits); }
  std::array<int, 4> permutation() override { return {2, 0, 3, 1}; }
  float exp(float value) override { return std::exp(value); }
  float log(float value) override { return std::log(value); }

  std::mt19937 bits;
};

struct ScratchFolder {
  fs::path path =
      fs::temp_directory_path() / ("ringloader-folder-" + std::to_string(std::random_device()()));
  ~ScratchFolder() { fs::remove_all(path); }

  std::string write(const std::string& name, const std::string& bytes = {}) const {
    const fs::path file = (path / name).make_preferred();
    fs::create_directories(file.parent_path());
    std::ofstream(file, std::ios::binary) << bytes;
    return file.string();
  }
};

std::vector<std::byte> result_of(const std::string& path, const image::Recipe& recipe,
                                 image::Draws& draws) {
  std::vector<std::byte> bytes;
  image::load_file(path, recipe, draws, [&](image::Shape shape, const image::Table* table) {
    const std::size_t element_size = table != nullptr ? table->element_size() : 1;
    bytes.resize(element_size * shape.channels * shape.height * shape.width);
    return image::Target{bytes, table};
  });
  return bytes;
}

}  // namespace

TEST_CASE("a folder lists a class's own files before those of its subfolders") {
  const ScratchFolder root;
  const std::vector<std::string> files{root.write("Z/x.JPG"), root.write("a/10.png"),
                                       root.write("a/z.jpeg"), root.write("a/b/0.jpg")};
  root.write("a/notes.txt");
  root.write("stray.jpg");
  const image::Folder folder(root.path);
  CHECK(folder.classes == std::vector<std::string>{"Z", "a"});
  CHECK(std::ranges::equal(folder.samples, files, {}, &image::Folder::Sample::path));
  CHECK(folder.samples.back().target == 1);

  CHECK_THROWS_WITH(image::Folder(root.path / "Z"), ContainsSubstring("no folder for any class"));
  root.write("empty/notes.txt");
  CHECK_THROWS_WITH(image::Folder(root.path), ContainsSubstring("empty has no image"));
}

TEST_CASE("a recipe refuses steps that make no sense, by name") {
  using namespace steps;
  const auto refuses = [](std::vector<steps::Step> list, const char* name) {
    CHECK_THROWS_WITH(image::Recipe(std::move(list)), ContainsSubstring(name));
  };
  refuses({Resize(0)}, "Resize");
  refuses({RandomResizedCrop{8, {1, 0.5}}}, "RandomResizedCrop");
  refuses({ColorJitter{.hue = 0.6}}, "ColorJitter");
  refuses({Normalize{{0.5}, {0.5}}}, "after ToTensor");
  refuses({ToTensor(), CenterCrop{8}}, "after ToTensor");
  refuses({ToTensor(), Normalize{{0.5}, {0}}}, "divide by 0");
}

TEST_CASE("a file gives its pixels by either route, or an error that names it") {
  const ScratchFolder root;
  PlainDraws draws;
  std::ifstream file(JPEG_FOLDER "/420.jpg", std::ios::binary);
  const std::string jpeg(std::istreambuf_iterator<char>(file), {});
  for (const std::string& bytes : {std::string(), std::string("GIF89a"), jpeg.substr(0, 30),
                                   jpeg.substr(0, jpeg.size() - 20)}) {
    CHECK_THROWS_WITH(result_of(root.write("bad.jpg", bytes), image::Recipe(), draws),
                      ContainsSubstring("bad.jpg"));
  }
  if (!image::load_jpeg_library()) return;

  const std::string plain = root.write("plain.jpg", jpeg);
  const std::string padded = root.write("padded.jpg", std::string(jpeg).insert(2, "\xFF"));
  const image::Recipe recipe({steps::RandomCrop{20, 10}, steps::RandomResizedCrop{{9, 11}},
                              steps::ColorJitter{0.4, 0.4, 0.4, 0.1}, steps::ToTensor()});
  for (int round = 0; round < 20; ++round) {
    PlainDraws same = draws;
    CHECK(result_of(plain, recipe, draws) == result_of(padded, recipe, same));
  }
}
