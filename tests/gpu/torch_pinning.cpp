// The C++ loader's pinning on a real CUDA device, by the route that RINGLOADER_PIN names.
#include <ATen/ATen.h>
#include <ATen/Context.h>
#include <torch/data/datasets/base.h>
#include <torch/data/samplers.h>
#include <torch/data/transforms.h>

#include <iostream>

#include "ringloader/torch.hpp"

namespace {

constexpr std::int64_t kBatches = 200;

struct Filled : torch::data::datasets::Dataset<Filled> {
  torch::data::Example<> get(std::size_t index) override {
    const auto value = static_cast<std::int64_t>(index);
    return {at::full({1 << 18}, value, at::kFloat), at::full({}, value, at::kLong)};
  }
  std::optional<std::size_t> size() const override { return kBatches; }
};

// Drops each batch while its copy is still queued behind other work.
bool survives_the_race(const ringloader::Options& options) {
  const auto loader = ringloader::make_data_loader<torch::data::samplers::SequentialSampler>(
      Filled().map(torch::data::transforms::Stack<>()), torch::data::DataLoaderOptions().workers(2),
      options);
  const at::Tensor square = at::ones({6144, 6144}, at::kCUDA);
  std::vector<at::Tensor> copies;
  for (const auto& batch : *loader) {
    if (options.device() ? !batch.data.is_cuda() : !batch.data.is_pinned()) return false;
    square.mm(square);
    copies.push_back(batch.data.to(at::kCUDA, /*non_blocking=*/true));
  }
  return at::cat(copies).cpu().eq(at::arange(kBatches).unsqueeze(1)).all().item<bool>();
}

}  // namespace

int main() {
  if (!at::hasCUDA()) {
    std::cerr << "There is no CUDA device.\n";
    return 1;
  }
  const bool pinned = survives_the_race(ringloader::Options().pin_memory(true));
  const bool moved = survives_the_race(ringloader::Options().device(at::Device(at::kCUDA)));
  std::cout << std::boolalpha << "pin_memory: " << pinned << "\ndevice: " << moved << '\n';
  return pinned && moved ? 0 : 1;
}
