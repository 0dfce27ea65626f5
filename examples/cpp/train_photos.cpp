// Trains a small network on a folder of JPEGs, with a folder for each class. Kill it at any time
// and run it again: it ends with the weights of a run that was never interrupted.
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <filesystem>
#include <iomanip>
#include <iostream>
#include <ringloader/torch.hpp>

auto make_photos(const std::string& root) {
  using namespace ringloader::steps;
  return ringloader::ImageFolder(root, {RandomResizedCrop{32}, RandomHorizontalFlip(), ToTensor(),
                                        Normalize{{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}}})
      .map(torch::data::transforms::Stack<>());
}

// The factory and worker_main() are for Windows. On Linux the dataset can be passed as it is.
const ringloader::DatasetFactory kPhotos("photos", make_photos);

// Each part gets an archive of its own within the checkpoint.
void write(torch::serialize::OutputArchive& checkpoint, const std::string& name, const auto& part) {
  torch::serialize::OutputArchive archive(checkpoint.compilation_unit());
  part.save(archive);
  checkpoint.write(name, archive);
}

void read(torch::serialize::InputArchive& checkpoint, const std::string& name, auto& part) {
  torch::serialize::InputArchive archive;
  checkpoint.read(name, archive);
  part.load(archive);
}

int main(int argc, char** argv) {
  ringloader::worker_main();
  if (argc != 4) {
    std::cerr << "usage: train_photos FOLDER CHECKPOINT WORKERS\n";
    return 2;
  }
  std::cout << std::unitbuf;
  const std::string path = argv[2];
  torch::manual_seed(0);
  torch::set_num_threads(1);
  auto photos = kPhotos(argv[1]);
  const auto classes = std::ssize(photos.dataset.dataset().classes());
  auto loader = ringloader::make_data_loader(
      std::move(photos), torch::data::DataLoaderOptions(16).workers(std::stoul(argv[3])),
      ringloader::Options().seed_per_batch(true).max_bad_samples(10));

  namespace nn = torch::nn;
  nn::Sequential model(nn::Conv2d(nn::Conv2dOptions(3, 16, 4).stride(4)), nn::ReLU(), nn::Flatten(),
                       nn::Dropout(0.1), nn::Linear(16 * 8 * 8, classes));
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));

  torch::Tensor epoch = torch::tensor(0);
  if (std::filesystem::exists(path)) {
    torch::serialize::InputArchive checkpoint;
    checkpoint.load_from(path);
    checkpoint.read("epoch", epoch, /*is_buffer=*/true);
    read(checkpoint, "model", *model);
    read(checkpoint, "optimizer", optimizer);
    read(checkpoint, "loader", *loader);
    std::cout << "resuming in epoch " << epoch.item<int>() << '\n';
  }

  for (int steps = 0; epoch.item<int>() < 20; epoch += 1) {
    for (auto& batch : *loader) {
      optimizer.zero_grad();
      torch::cross_entropy_loss(model->forward(batch.data), batch.target).backward();
      optimizer.step();
      if (++steps % 10 != 0) continue;

      torch::serialize::OutputArchive checkpoint;
      checkpoint.write("epoch", epoch, /*is_buffer=*/true);
      write(checkpoint, "model", *model);
      write(checkpoint, "optimizer", optimizer);
      write(checkpoint, "loader", *loader);
      checkpoint.save_to(path + ".new");
      std::filesystem::rename(path + ".new", path);  // A kill leaves the old one or the new.
      std::cout << "saved in epoch " << epoch.item<int>() << '\n';
    }
  }

  std::cout << loader->stats() << "\nsums of the weights:" << std::setprecision(17);
  for (const auto& weights : model->parameters()) {
    std::cout << ' ' << weights.sum(torch::kDouble).item<double>();
  }
  std::cout << '\n';
}
