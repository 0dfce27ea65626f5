// Image files in a folder for each class.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "ringloader/image/recipe.hpp"

namespace ringloader::image {

/// What torchvision's ImageFolder lists, in its order. Names are in UTF-8.
struct Folder {
  struct Sample {
    std::string path;
    std::int64_t target;
  };

  /// Throws std::runtime_error if there is no class, or if one has no image.
  explicit Folder(const std::filesystem::path& root);

  std::vector<std::string> classes;
  std::vector<Sample> samples;
};

/// Gives the place for a result of this shape, whose elements are those of the table or else bytes.
using MakeTarget = std::function<Target(Shape shape, const Table* table)>;

/// Runs the recipe on a JPEG file. Whatever goes wrong is a std::runtime_error that names the file.
void load_file(const std::string& path, const Recipe& recipe, Draws& draws,
               const MakeTarget& make_target);

}  // namespace ringloader::image
