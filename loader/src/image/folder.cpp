#include "ringloader/image/folder.hpp"

#include <algorithm>
#include <fstream>
#include <map>
#include <stdexcept>

#include "ringloader/image/transform.hpp"

namespace ringloader::image {
namespace {

namespace fs = std::filesystem;

std::string utf8_of(const fs::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

fs::path path_from_utf8(const std::string& text) {
  return std::u8string(text.begin(), text.end());
}

// Files of other formats are listed too, so that every index means what it does in torchvision.
bool has_image_extension(std::string name) {
  for (char& letter : name) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  const auto known = {".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"};
  return std::ranges::any_of(known, [&](const char* end) { return name.ends_with(end); });
}

// It follows links. One that leads nowhere counts as a file.
bool leads_to_folder(const fs::directory_entry& entry) {
  std::error_code ignored;
  return entry.is_directory(ignored);
}

void find_images(const fs::path& folder, std::map<std::string, std::vector<std::string>>& found) {
  std::vector<std::string>& files = found[utf8_of(folder)];
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (leads_to_folder(entry)) {
      find_images(entry.path(), found);
    } else if (std::string path = utf8_of(entry.path()); has_image_extension(path)) {
      files.push_back(std::move(path));
    }
  }
  std::ranges::sort(files);
}

std::vector<std::uint8_t> read_image_file(const fs::path& path) {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error) throw std::runtime_error(error.message());
  std::vector<std::uint8_t> bytes(size);
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes))) {
    throw std::runtime_error("it cannot be read");
  }
  return bytes;
}

void run_on_jpeg(std::span<const std::uint8_t> file, const Recipe& recipe, Draws& draws,
                 const MakeTarget& make_target) {
  std::optional<Jpeg> jpeg = Jpeg::open(file);
  std::optional<DecodedJpeg> whole;
  if (!jpeg) whole = decode_whole(file);
  const Shape source = jpeg ? jpeg->shape() : whole->shape;
  check_pixel_count(source);
  const std::vector<Step> drawn = recipe.draw(source, draws);
  const Shape shape = shape_after(source, drawn);
  const Target target = make_target(shape, recipe.table(shape.channels));
  if (jpeg && transform(*jpeg, drawn, target)) return;
  if (!whole) whole = decode_whole(file);
  transform(whole->pixels(), drawn, target);
}

}  // namespace

Folder::Folder(const fs::path& root) {
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    if (leads_to_folder(entry)) classes.push_back(utf8_of(entry.path().filename()));
  }
  if (classes.empty()) throw std::runtime_error(utf8_of(root) + " has no folder for any class");
  std::ranges::sort(classes);
  for (std::size_t target = 0; target < classes.size(); ++target) {
    const fs::path folder = root / path_from_utf8(classes[target]);
    std::map<std::string, std::vector<std::string>> by_folder;
    find_images(folder, by_folder);
    const std::size_t before = samples.size();
    for (auto& [name, files] : by_folder) {
      for (std::string& path : files) {
        samples.push_back({std::move(path), static_cast<std::int64_t>(target)});
      }
    }
    if (samples.size() == before) throw std::runtime_error(utf8_of(folder) + " has no image");
  }
}

void load_file(const std::string& path, const Recipe& recipe, Draws& draws,
               const MakeTarget& make_target) {
  try {
    run_on_jpeg(read_image_file(path_from_utf8(path)), recipe, draws, make_target);
  } catch (const std::exception& error) {
    throw std::runtime_error("cannot load " + path + ": " + error.what());
  }
}

}  // namespace ringloader::image
