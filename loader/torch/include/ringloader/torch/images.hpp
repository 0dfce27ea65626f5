// torchvision's ImageFolder and transforms, on the engine's kernels.
#pragma once

#include <torch/data/datasets/base.h>
#include <torch/data/transforms/base.h>

#include <filesystem>
#include <memory>

#include "ringloader/image/folder.hpp"
#include "ringloader/torch/tensors.hpp"

namespace ringloader {
// In ringloader itself, a dataset would draw our make_data_loader() into libtorch's own calls.
namespace datasets {

/// JPEG files in a folder for each class. The steps draw from libtorch's generator. Copies share
/// the list of files, and any number of threads may use one.
class ImageFolder : public torch::data::datasets::Dataset<ImageFolder> {
 public:
  explicit ImageFolder(const std::filesystem::path& root, std::vector<steps::Step> steps = {});

  /// The image as channels x height x width, and the number of its class.
  torch::data::Example<> get(std::size_t index) override { return load(index, nullptr); }
  /// The same, written into the batch's next row if there is a batch.
  torch::data::Example<> load(std::size_t index, detail::Stacker* batch) const;
  std::optional<std::size_t> size() const override { return folder_->samples.size(); }

  const std::vector<std::string>& classes() const { return folder_->classes; }
  const std::vector<image::Folder::Sample>& samples() const { return folder_->samples; }

 private:
  image::Recipe recipe_;
  std::shared_ptr<const image::Folder> folder_;
};

/// The same steps for .map(), on images that are bytes of channels x height x width.
class ImageSteps
    : public torch::data::transforms::Transform<torch::data::Example<>, torch::data::Example<>> {
 public:
  explicit ImageSteps(std::vector<steps::Step> steps) : recipe_(std::move(steps)) {}

  torch::data::Example<> apply(torch::data::Example<> example) override;

 private:
  image::Recipe recipe_;
};

}  // namespace datasets

using datasets::ImageFolder;
using datasets::ImageSteps;

}  // namespace ringloader
