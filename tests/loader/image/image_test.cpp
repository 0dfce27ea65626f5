#include <atomic>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "support/image_cases.hpp"
#include "support/support.hpp"

namespace ringloader::test {
namespace {

using namespace image;

Choose seeded(unsigned seed) {
  return [random = std::mt19937(seed)](int limit) mutable {
    return static_cast<int>(random() % limit);
  };
}

std::vector<int> after(const std::vector<std::uint8_t>& row, const Step& step) {
  OwnedImage source{{1, 1, static_cast<int>(row.size())}};
  std::ranges::copy(std::as_bytes(std::span(row)), source.bytes.begin());
  const OwnedImage result = transformed(source, {&step, 1});
  std::vector<int> values;
  values.reserve(result.bytes.size());
  for (const std::byte byte : result.bytes) {
    values.push_back(std::to_integer<int>(byte));
  }
  return values;
}

std::vector<std::uint8_t> jpeg_file(const std::string& name) {
  std::ifstream file(std::filesystem::path(JPEG_FOLDER) / (name + ".jpg"), std::ios::binary);
  REQUIRE(file);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

TEST_CASE("the fastest kernels on a list of steps give what the portable ones give step by step") {
#if defined(__aarch64__)
  CHECK(std::string(kernels_name()) == "neon");
#endif
  for (unsigned seed = 0; seed < 600; ++seed) {
    CAPTURE(seed, kernels_name());
    REQUIRE(agrees_with_plain_way(seeded(seed)));
  }
}

TEST_CASE("every filter gives the portable bytes at every scale") {
  OwnedImage source{{1, 5, 400}};
  fill_with_noise(source.bytes, 0);
  for (int filter = 1; filter < 6; ++filter) {
    for (int width = 1; width < 900; width += 1 + width / 16) {
      const Step steps[] = {Resize{width, 5, static_cast<Filter>(filter)}};
      CAPTURE(filter, width);
      REQUIRE(transformed(source, steps).bytes == step_by_step(source, steps).bytes);
    }
  }
}

// The Python tests compare far more with Pillow, but do not run on every processor.
TEST_CASE("steps give the values that Pillow 12 gave") {
  using Values = std::vector<int>;
  const std::vector<std::uint8_t> row{10, 250, 0, 99, 180, 255, 31};
  CHECK(after(row, Resize{5, 1, Filter::kNearest}) == Values{10, 0, 99, 180, 31});
  CHECK(after(row, Resize{5, 1, Filter::kLanczos}) == Values{104, 118, 60, 238, 100});
  CHECK(after(row, Resize{5, 1, Filter::kBilinear}) == Values{90, 111, 96, 213, 106});
  CHECK(after(row, Resize{5, 1, Filter::kBicubic}) == Values{93, 113, 80, 224, 100});
  CHECK(after(row, Resize{5, 1, Filter::kBox}) == Values{10, 125, 99, 218, 31});
  CHECK(after(row, Resize{5, 1, Filter::kHamming}) == Values{59, 98, 98, 209, 77});
  CHECK(after(row, Brightness{0.77F}) == Values{7, 192, 0, 76, 138, 196, 23});
  CHECK(after(row, Contrast{1.1F}) == Values{0, 255, 0, 97, 186, 255, 22});
}

TEST_CASE("padding goes on repeating where it is wider than the image") {
  using Values = std::vector<int>;
  CHECK(after({1, 2, 3}, Pad{5, 0, 1, 0, PadMode::kReflect}) == Values{2, 1, 2, 3, 2, 1, 2, 3, 2});
  CHECK(after({1, 2}, Pad{5, 0, 1, 0, PadMode::kSymmetric}) == Values{1, 1, 2, 2, 1, 1, 2, 2});
  CHECK(after({7}, Pad{1, 0, 1, 0, PadMode::kReflect}) == Values{7, 7, 7});
}

TEST_CASE("a table of normalised floats is computed, and gives the bits that it holds") {
  const bool divides = GENERATE(true, false), is_edited = GENERATE(true, false);
  const int width = GENERATE(3, 43, 160);
  std::vector<float> elements(768);
  for (int at = 0; at < 768; ++at) {
    const auto value = static_cast<float>(at % 256);
    const volatile float scaled = divides ? value / 255 : value * (1.0F / 255);  // It is rounded.
    elements[at] = (scaled - std::array{0.485F, 0.5F, 0.0F}[at / 256]) /
                   std::array{0.229F, 0.5F, 1.0F}[at / 256];
  }
  if (is_edited) elements[100] = std::nextafter(elements[100], 0.0F);
  const Table table(std::as_bytes(std::span(elements)), 3);
  CHECK(table.normalisation(0).has_value() == !is_edited);
  CHECK((table.normalisation(1) && table.normalisation(2)));

  OwnedImage source{{3, 110, width}};
  fill_with_noise(source.bytes, 0);
  const std::size_t count = source.bytes.size();
  std::vector<float> expected(count), written(count + 8);
  for (std::size_t at = 0; at < count; ++at) {
    expected[at % 3 * (count / 3) + at / 3] =
        elements[at % 3 * 256 + std::to_integer<int>(source.bytes[at])];
  }
  for (int offset = 0; offset <= 8; offset += 4) {  // Some are aligned for vectors, and some not.
    use_portable_kernels(offset == 8);
    const std::span target = std::span(written).subspan(offset, count);
    transform(source.pixels(), {}, {std::as_writable_bytes(target), &table});
    use_portable_kernels(false);
    CHECK(std::ranges::equal(target, expected));
  }
}

TEST_CASE("threads transform images at the same time") {
  const auto run = [](unsigned seed) {
    const Choose choose = seeded(seed);
    const OwnedImage source = any_image(choose);
    return transformed(source, any_steps(choose, source.shape)).bytes;
  };
  std::vector<std::vector<std::byte>> expected(10);
  for (unsigned seed = 0; seed < expected.size(); ++seed) expected[seed] = run(seed);
  std::atomic<int> wrong = 0;
  std::vector<std::thread> threads(10);
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (unsigned seed = 0; seed < expected.size(); ++seed)
        wrong += run(seed) != expected[seed] ? 1 : 0;
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == 0);
}

TEST_CASE("invalid steps, tables and targets are refused") {
  const OwnedImage source{{3, 2, 2}};
  for (const Step& step : std::vector<Step>{Crop{{0, 0, 0, 1}}, Crop{{1 << 30, 0, 1, 1}}, Pad{-1},
                                            Resize{1 << 25, 1}, Grayscale{2}}) {
    CHECK_THROWS_AS(transformed(source, {&step, 1}), std::invalid_argument);
  }
  std::vector<std::byte> memory(256);
  const Table grey(memory, 1);
  CHECK_THROWS_AS(Table(memory, 3), std::invalid_argument);
  CHECK_THROWS_AS(transform(source.pixels(), {}, {memory}), std::invalid_argument);
  CHECK_THROWS_AS(transform(source.pixels(), {}, {std::span(memory).first(12), &grey}),
                  std::invalid_argument);
}

TEST_CASE("steps on a JPEG give what they give on its decoded image") {
  const auto file = jpeg_file(GENERATE("grey", "444", "422", "420", "420_restarts"));
  std::optional<Jpeg> jpeg = Jpeg::open(file);
  REQUIRE(jpeg.has_value() == load_jpeg_library().has_value());
  if (!jpeg) SKIP("libjpeg-turbo is missing");
  CHECK(jpeg->shape() == Shape{3, 37, 53});
  const OwnedImage whole = decoded(*jpeg, {}).value();
  const Choose choose = seeded(0);
  for (int round = 0; round < 60; ++round) {
    std::vector<Step> steps{Crop{{choose(53), choose(37), 1 + choose(40), 1 + choose(40)}}};
    steps.push_back(any_step(choose, shape_after(whole.shape, steps)));
    REQUIRE(decoded(*jpeg, steps).value().bytes == transformed(whole, steps).bytes);
  }
}

TEST_CASE("a JPEG that is cut short is declined, with or without an end marker") {
  if (!load_jpeg_library()) SKIP("libjpeg-turbo is missing");
  const auto whole = jpeg_file("420");
  for (auto end = whole.begin(); end != whole.end(); ++end) {
    REQUIRE_FALSE(Jpeg::open(std::vector(whole.begin(), end)));
  }
  auto file = whole;
  file.erase(file.end() - 100, file.end() - 2);
  Jpeg jpeg = Jpeg::open(file).value();
  CHECK_FALSE(decoded(jpeg, {}));
}

}  // namespace ringloader::test
