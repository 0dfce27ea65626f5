#include <ATen/ATen.h>
#include <torch/data/dataloader.h>
#include <torch/data/samplers.h>
#include <torch/data/transforms.h>

#include "ringloader/torch.hpp"
#undef CHECK  // c10 has one too.
#include "support/support.hpp"

using namespace ringloader::test;
using torch::data::DataLoaderOptions;
using torch::data::Example;
using torch::data::samplers::SequentialSampler;
namespace transforms = torch::data::transforms;

namespace {

constexpr std::int64_t kCount = 8;

// Its examples are transposed views of its own memory.
struct Planes : torch::data::datasets::Dataset<Planes> {
  explicit Planes(std::int64_t side)
      : planes(at::arange(kCount * side * side, at::kFloat).reshape({kCount, side, side})) {}

  Example<> get(std::size_t index) override {
    const auto at = static_cast<std::int64_t>(index);
    return {planes[at].t(), at::full({}, at, at::kLong)};
  }
  std::optional<std::size_t> size() const override { return kCount; }

  at::Tensor planes;
};

auto negated_in_place(ringloader::CachedDataset<Planes> planes) {
  return std::move(planes)
      .map(transforms::TensorLambda<>([](const at::Tensor& data) { return data.neg_(); }))
      .map(transforms::Stack<>());
}

auto make_cached_planes(std::int64_t side) {
  return negated_in_place(ringloader::cached(Planes(side)));
}

const ringloader::DatasetFactory kCachedPlanes("cached planes", make_cached_planes);

template <typename Loader>
void check_two_epochs(Loader& loader, std::int64_t side) {
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::vector<at::Tensor> batches;
    for (const Example<>& batch : loader) batches.push_back(batch.data);
    CHECK(at::cat(batches).equal(-Planes(side).planes.transpose(1, 2)));
  }
}

}  // namespace

TEST_CASE("workers share a cache, and .map() may edit its examples in place", "[cache]") {
  ringloader::Options options;
  options.start_method(GENERATE(from_range(start_methods())));
  auto made = kCachedPlanes(600);
  auto unstacked = made.dataset.dataset();
  const auto cache = unstacked.dataset();
  const auto loader = ringloader::make_data_loader<SequentialSampler>(
      std::move(made), DataLoaderOptions(2).workers(2), options);
  check_two_epochs(*loader, 600);
  const ringloader::CacheInfo info = cache.cache_info();
  CHECK(std::array{info.hits, info.misses, info.samples} == std::array<std::uint64_t, 3>{8, 8, 8});
}

TEST_CASE("a cache that is too small serves the threads of libtorch's loader", "[cache]") {
  const auto cache = ringloader::cached(Planes(16), 4000);
  const auto loader = torch::data::make_data_loader<SequentialSampler>(
      negated_in_place(cache), DataLoaderOptions(2).workers(2));
  check_two_epochs(*loader, 16);
  CHECK((cache.cache_info().samples == 3 && cache.cache_info().hits == 3));
  cache.clear();
  CHECK(cache.cache_info().bytes == 0);
}

TEST_CASE("a cache does not freeze a random step", "[cache]") {
  const auto noisy = [](const at::Tensor& data) { return data + at::rand({1}); };
  auto cache = ringloader::cached(Planes(4).map(transforms::TensorLambda<>(noisy)));
  CHECK_THROWS_AS(cache.get(0), ringloader::RandomExamples);
}

TEST_CASE("a directory keeps examples for a later run, which checks some", "[cache]") {
  const std::string directory = "cached-" + std::to_string(ringloader::ipc::this_process());
  const auto hits_of_run = [&](std::int64_t side) {
    const auto cache = ringloader::cached(
        Planes(side), ringloader::CacheOptions().directory(directory).key("planes"));
    check_two_epochs(*torch::data::make_data_loader<SequentialSampler>(negated_in_place(cache), 2),
                     side);
    return cache.cache_info().hits;
  };
  CHECK(hits_of_run(16) == 8);
  CHECK(hits_of_run(16) == 16);
  CHECK(hits_of_run(17) == 8);
  std::filesystem::remove_all(directory);
}
