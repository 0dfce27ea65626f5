// ringloader's C++ loader beside libtorch's, with as many workers as that has threads.
//
//   libtorch_benchmark PHOTOS [JOB]     PHOTOS has a folder of JPEGs for each class.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/data/dataloader.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ringloader/torch.hpp>

#ifdef WITH_JPEG
#include <jpeglib.h>
#endif

namespace {

using torch::data::Example;

constexpr std::size_t kBatchSize = 64;
constexpr std::size_t kWorkers = 2;
constexpr int kEpochs = 9;

// Images that are kept as bytes, and converted to floats for each sample.
class Images : public torch::data::datasets::Dataset<Images> {
 public:
  Images(std::int64_t side, std::size_t batches)
      : pixels_(at::randint(256, {128, 3, side, side}, at::kByte)), batches_(batches) {}

  Example<> get(std::size_t index) override {
    const auto number = static_cast<std::int64_t>(index);
    return {pixels_[number % 128].to(at::kFloat), at::scalar_tensor(number, at::kLong)};
  }
  std::optional<std::size_t> size() const override { return batches_ * kBatchSize; }

 private:
  at::Tensor pixels_;
  std::size_t batches_;
};

#ifdef WITH_JPEG
// The usual training recipe, from libjpeg-turbo and torch's own operations. It resizes bytes with
// their channels last, which is torch's fastest way.
class Photos : public torch::data::datasets::Dataset<Photos> {
 public:
  explicit Photos(const std::string& root) : samples_(ringloader::ImageFolder(root).samples()) {}

  Example<> get(std::size_t index) override {
    at::Tensor image = crop(decode(samples_[index].path)).unsqueeze(0).permute({0, 3, 1, 2});
    image = at::_upsample_bilinear2d_aa(image, {224, 224}, false)[0].contiguous();
    if (uniform(0, 1) < 0.5) image = image.flip(2);
    return {image.to(at::kFloat).sub_(mean_).div_(deviation_),
            at::scalar_tensor(samples_[index].target, at::kLong)};
  }
  std::optional<std::size_t> size() const override { return samples_.size(); }

 private:
  static double uniform(double low, double high) {
    return at::empty({1}).uniform_(low, high).item<double>();
  }

  static at::Tensor decode(const std::string& path) {
    std::FILE* file = std::fopen(path.c_str(), "rb");
    TORCH_CHECK(file != nullptr, "cannot open ", path);
    jpeg_decompress_struct state{};
    jpeg_error_mgr errors{};
    state.err = jpeg_std_error(&errors);
    jpeg_create_decompress(&state);
    jpeg_stdio_src(&state, file);
    jpeg_read_header(&state, TRUE);
    state.out_color_space = JCS_RGB;
    jpeg_start_decompress(&state);
    at::Tensor image = at::empty({state.output_height, state.output_width, 3}, at::kByte);
    while (state.output_scanline < state.output_height) {
      JSAMPROW row = image.data_ptr<JSAMPLE>() + (state.output_scanline * image.stride(0));
      jpeg_read_scanlines(&state, &row, 1);
    }
    jpeg_destroy_decompress(&state);
    std::fclose(file);
    return image;
  }

  static at::Tensor crop(const at::Tensor& image) {
    for (int attempt = 0; attempt < 10; ++attempt) {
      const double area = static_cast<double>(image.size(0) * image.size(1)) * uniform(0.08, 1);
      const double ratio = std::exp(uniform(std::log(0.75), -std::log(0.75)));
      const std::int64_t height = std::llround(std::sqrt(area / ratio));
      const std::int64_t width = std::llround(std::sqrt(area * ratio));
      if (height > image.size(0) || width > image.size(1)) continue;
      const auto start = [](std::int64_t most) { return at::randint(most + 1, {}).item<int>(); };
      return image.narrow(0, start(image.size(0) - height), height)
          .narrow(1, start(image.size(1) - width), width)
          .contiguous();
    }
    return image;
  }

  std::vector<ringloader::image::Folder::Sample> samples_;
  at::Tensor mean_ = at::tensor({0.485F, 0.456F, 0.406F}).view({3, 1, 1}) * 255;
  at::Tensor deviation_ = at::tensor({0.229F, 0.224F, 0.225F}).view({3, 1, 1}) * 255;
};
#endif

// The median over the epochs, in milliseconds for a batch. `run_epoch` returns their number.
template <typename RunEpoch>
double median_time(RunEpoch run_epoch) {
  std::vector<double> times;
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    const auto start = std::chrono::steady_clock::now();
    const auto batches = static_cast<double>(run_epoch());
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    times.push_back(time.count() / batches);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// The loop reads one value from each page.
template <typename Loader>
double time_per_batch(Loader loader) {
  return median_time([&] {
    int batches = 0;
    for (auto& batch : *loader) {
      batch.data.view(-1).slice(0, 0, std::nullopt, 1024).sum();
      ++batches;
    }
    return batches;
  });
}

// No loader can be faster than its dataset's get() alone, shared out among the workers.
template <typename Dataset>
double time_of_get(Dataset dataset) {
  const std::size_t batches = std::max<std::size_t>(dataset.size().value() / kBatchSize / 4, 1);
  return median_time([&] {
    for (std::size_t index = 0; index < batches * kBatchSize; ++index) dataset.get(index);
    return batches * kWorkers;
  });
}

template <typename Theirs, typename Ours>
void compare(const char* job, Theirs theirs, Ours ours) {
  const torch::data::transforms::Stack<> stack;
  const auto options = torch::data::DataLoaderOptions(kBatchSize).workers(kWorkers);
  const double threads = time_per_batch(torch::data::make_data_loader(theirs.map(stack), options));
  const double workers = time_per_batch(ringloader::make_data_loader(ours.map(stack), options));
  std::printf("%-8s %14.3f %14.3f %8.2fx %15.3f\n", job, threads, workers, threads / workers,
              time_of_get(std::move(ours)));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::fputs("usage: libtorch_benchmark PHOTOS [small | large | jpeg]\n", stderr);
    return 2;
  }
  const auto is_wanted = [&](std::string_view job) { return argc == 2 || job == argv[2]; };
  at::set_num_threads(1);
  std::printf("%-8s %14s %14s %9s %15s\n", "job", "libtorch ms", "ringloader ms", "speed-up",
              "get() alone ms");
  if (is_wanted("large")) compare("large", Images(224, 40), Images(224, 40));
  if (is_wanted("small")) compare("small", Images(32, 400), Images(32, 400));
#ifdef WITH_JPEG
  using namespace ringloader::steps;
  const std::vector<Step> recipe{RandomResizedCrop{224}, RandomHorizontalFlip(), ToTensor(),
                                 Normalize{{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}}};
  if (is_wanted("jpeg")) compare("jpeg", Photos(argv[1]), ringloader::ImageFolder(argv[1], recipe));
#else
  std::puts("The job with JPEGs needs libjpeg-turbo.");
#endif
}
