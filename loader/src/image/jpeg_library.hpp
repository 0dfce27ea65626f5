// libjpeg-turbo is loaded at run time, and only its headers are needed to build. So a program
// starts without it, and none of its symbols meet those of the copies that Pillow and torchvision
// bring.
#pragma once

#include <csetjmp>
#include <cstdio>  // jpeglib.h needs it first.

#include <jpeglib.h>

namespace ringloader::image {

struct JpegFunctions {
  decltype(&jpeg_std_error) std_error;
  decltype(&jpeg_CreateDecompress) create;
  decltype(&jpeg_destroy_decompress) destroy;
  decltype(&jpeg_mem_src) mem_src;
  decltype(&jpeg_read_header) read_header;
  decltype(&jpeg_start_decompress) start;
  decltype(&jpeg_crop_scanline) crop_scanline;
  decltype(&jpeg_skip_scanlines) skip_scanlines;
  decltype(&jpeg_read_scanlines) read_scanlines;
};

/// Null if the library is missing.
const JpegFunctions* jpeg_functions();

class JpegScan;

/// libjpeg's state for one pass over one file.
class Decompressor {
 public:
  explicit Decompressor(const JpegFunctions& functions);
  Decompressor(const Decompressor&) = delete;
  ~Decompressor() { library.destroy(&state); }

  /// Fails if the library was built for another layout of the state.
  [[nodiscard]] bool create();

  /// Returns false if the library raises an error or a warning. It jumps out of `calls` to do so,
  /// so they may own nothing.
  template <typename Calls>
  [[nodiscard]] bool attempt(const Calls& calls) {
    if (setjmp(on_failure_) != 0) return false;
    calls();
    return true;
  }

  const JpegFunctions& library;
  jpeg_decompress_struct state{};
  JpegScan* scan = nullptr;  ///< What reads the codes, unless the library does.

 private:
  jpeg_error_mgr errors_{};
  std::jmp_buf on_failure_{};
};

}  // namespace ringloader::image
