// Writes what ImageFolder gives for a folder, for test_cpp_folder.py to compare with torchvision.
//
//   write_images ROOT OUTPUT_FOLDER
#include <ATen/ATen.h>

#include <fstream>
#include <iostream>
#include <map>

#include "ringloader/torch.hpp"

namespace {

using namespace ringloader::steps;

std::map<std::string, std::vector<Step>> recipes() {
  const Normalize normalize{{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}};
  return {
      {"training", {RandomResizedCrop{48}, RandomHorizontalFlip(), ToTensor(), normalize}},
      {"validation", {Resize(56), CenterCrop{48}, ToTensor(), normalize}},
      {"bytes", {CenterCrop{{61, 90}}, RandomCrop{{50, 70}, 4, PadMode::kReflect}}},
      {"colours",
       {RandomResizedCrop{{20, 30}, {0.9, 1.0}, {0.9, 1.1}, Filter::kBicubic},
        ColorJitter{0.4, 1.2, 0.3, 0.2}, RandomGrayscale{0.3}, RandomVerticalFlip(), ToTensor()}},
      {"grey", {Resize(31, 17), Grayscale(), ToTensor(), Normalize{{0.5}, {0.25}}}},
  };
}

// A few epochs from one seed. A file that cannot be decoded is left out, with a warning.
template <typename Dataset>
void write_epochs(const std::filesystem::path& path, Dataset dataset) {
  std::ofstream file(path, std::ios::binary);
  auto loader = ringloader::make_data_loader<torch::data::samplers::SequentialSampler>(
      std::move(dataset).map(torch::data::transforms::Stack<>()), 4,
      ringloader::Options().max_bad_samples(10));
  at::manual_seed(3);
  for (int epoch = 0; epoch < 8; ++epoch) {
    for (auto& batch : *loader) {
      const at::Tensor data = batch.data.contiguous();
      file.write(static_cast<const char*>(data.const_data_ptr()),
                 static_cast<std::streamsize>(data.nbytes()));
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::filesystem::path output = argv[2];
  const ringloader::ImageFolder folder(argv[1]);
  for (const auto& [path, target] : folder.samples()) {
    std::cout << path << '\t' << target << '\t' << folder.classes().at(target) << '\n';
  }
  for (const auto& [name, steps] : recipes()) {
    write_epochs(output / name, ringloader::ImageFolder(argv[1], steps));
    write_epochs(output / (name + ".cached"),
                 ringloader::cached(folder).map(ringloader::ImageSteps(steps)));
  }
}
