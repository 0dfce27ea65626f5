#include "ringloader/torch/images.hpp"

#include <c10/core/InferenceMode.h>

#include <map>

#include "ringloader/image/transform.hpp"

namespace ringloader::datasets {
namespace {

// The kernels that torchvision's expressions end up in, without a new tensor for each draw.
class TorchDraws : public image::Draws {
 public:
  static TorchDraws& of_this_thread() {
    const c10::InferenceMode off(false);  // Or its tensors could be written only in that mode.
    thread_local TorchDraws draws;
    return draws;
  }

  float uniform(double low, double high) override { return value_of(real_.uniform_(low, high)); }
  float exp(float value) override { return value_of(holding(value).exp_()); }

  // Only the bounds in a recipe are asked for, and those for every image.
  float log(float value) override {
    if (!logs_.contains(value)) logs_[value] = value_of(holding(value).log_());
    return logs_[value];
  }

  int up_to(int largest) override {
    return static_cast<int>(*whole_.random_(0, largest + 1).const_data_ptr<std::int64_t>());
  }

  std::array<int, 4> permutation() override {
    const at::Tensor order = at::randperm(4, at::kLong);
    std::array<int, 4> places{};
    std::copy_n(order.const_data_ptr<std::int64_t>(), places.size(), places.begin());
    return places;
  }

 private:
  static float value_of(const at::Tensor& real) { return *real.const_data_ptr<float>(); }

  at::Tensor& holding(float value) {
    *real_.data_ptr<float>() = value;
    return real_;
  }

  at::Tensor real_ = at::empty({1}, at::kFloat);
  at::Tensor whole_ = at::empty({1}, at::kLong);
  std::map<float, float> logs_;
};

// Outside a batch, bytes keep their channels side by side, as after PILToTensor. ImageSteps can
// then read them in place.
image::Target make_image(at::Tensor& tensor, image::Shape shape, const image::Table* table,
                         detail::Stacker* batch) {
  const auto [channels, height, width] = shape;
  const at::ScalarType dtype = table != nullptr ? at::kFloat : at::kByte;
  const bool channels_last = batch == nullptr && table == nullptr;
  if (batch != nullptr) {
    tensor = batch->next_row({channels, height, width}, dtype);
  } else if (channels_last) {
    tensor = at::empty({height, width, channels}, dtype).permute({2, 0, 1});
  } else {
    tensor = at::empty({channels, height, width}, dtype);
  }
  return {{static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()}, table, channels_last};
}

}  // namespace

ImageFolder::ImageFolder(const std::filesystem::path& root, std::vector<steps::Step> steps)
    : recipe_(std::move(steps)), folder_(std::make_shared<image::Folder>(root)) {}

torch::data::Example<> ImageFolder::load(std::size_t index, detail::Stacker* batch) const {
  const image::Folder::Sample& sample = folder_->samples.at(index);
  TorchDraws& draws = TorchDraws::of_this_thread();
  at::Tensor data;
  image::load_file(sample.path, recipe_, draws, [&](image::Shape shape, const image::Table* table) {
    return make_image(data, shape, table, batch);
  });
  return {std::move(data), at::scalar_tensor(sample.target, at::kLong)};
}

torch::data::Example<> ImageSteps::apply(torch::data::Example<> example) {
  const at::Tensor& data = example.data;
  if (!data.defined() || !data.is_cpu() || data.scalar_type() != at::kByte || data.dim() != 3 ||
      (data.size(0) != 1 && data.size(0) != 3) || std::max(data.size(1), data.size(2)) > INT_MAX) {
    throw std::invalid_argument(
        "ringloader::ImageSteps needs bytes on the CPU, as 1 or 3 channels x height x width");
  }
  const at::Tensor bytes = data.permute({1, 2, 0}).contiguous();
  const auto side = [&](int dimension) { return static_cast<int>(data.size(dimension)); };
  const image::Pixels pixels{bytes.const_data_ptr<std::uint8_t>(),
                             {side(0), side(1), side(2)},
                             side(0),
                             data.size(0) * data.size(2)};
  const std::vector<image::Step> drawn = recipe_.draw(pixels.shape, TorchDraws::of_this_thread());
  const image::Shape shape = image::shape_after(pixels.shape, drawn);
  at::Tensor result;
  image::transform(pixels, drawn,
                   make_image(result, shape, recipe_.table(shape.channels), nullptr));
  return {std::move(result), std::move(example.target)};
}

}  // namespace ringloader::datasets
