#include "jpeg_library.hpp"

#include <stdexcept>

#include "ringloader/image/jpeg.hpp"
#include "ringloader/ipc/library.hpp"

namespace ringloader::image {
namespace {

struct LoadedJpegLibrary {
  std::optional<std::string> file;
  JpegFunctions functions{};
};

// Throws std::runtime_error unless this is libjpeg-turbo, with the interface of our headers.
LoadedJpegLibrary load_from(const std::string& file) {
  const ipc::Library library(file, file);
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(library.find(name));
    if (function == nullptr) throw std::runtime_error(name);
  };
  JpegFunctions found{};
  find(found.std_error, "jpeg_std_error");
  find(found.create, "jpeg_CreateDecompress");
  find(found.destroy, "jpeg_destroy_decompress");
  find(found.mem_src, "jpeg_mem_src");
  find(found.read_header, "jpeg_read_header");
  find(found.start, "jpeg_start_decompress");
  find(found.crop_scanline, "jpeg_crop_scanline");
  find(found.skip_scanlines, "jpeg_skip_scanlines");
  find(found.read_scanlines, "jpeg_read_scanlines");
  if (!Decompressor(found).create()) throw std::runtime_error("another interface");
  return {file, found};
}

LoadedJpegLibrary search_for_library(const std::string& preferred) {
  const std::string version = std::to_string(JPEG_LIB_VERSION == 62 ? 62 : JPEG_LIB_VERSION / 10);
  const std::string files[] = {preferred, RINGLOADER_JPEG_FILE, "libjpeg.so." + version,
                               "jpeg" + version + ".dll"};
  for (const std::string& file : files) {
    try {
      if (!file.empty()) return load_from(file);
    } catch (const std::runtime_error&) {
      continue;
    }
  }
  return {};
}

const LoadedJpegLibrary& loaded_library(const std::string& preferred = {}) {
  static const LoadedJpegLibrary loaded = search_for_library(preferred);
  return loaded;
}

}  // namespace

const std::optional<std::string>& load_jpeg_library(const std::string& preferred) {
  return loaded_library(preferred).file;
}

const JpegFunctions* jpeg_functions() {
  return loaded_library().file ? &loaded_library().functions : nullptr;
}

Decompressor::Decompressor(const JpegFunctions& functions) : library(functions) {
  state.client_data = this;
  state.err = library.std_error(&errors_);
  errors_.error_exit = [](j_common_ptr common) {
    std::longjmp(static_cast<Decompressor*>(common->client_data)->on_failure_, 1);
  };
  errors_.emit_message = [](j_common_ptr common, int level) {
    if (level < 0) common->err->error_exit(common);
  };
}

bool Decompressor::create() {
  return attempt([this] { library.create(&state, JPEG_LIB_VERSION, sizeof state); });
}

}  // namespace ringloader::image
