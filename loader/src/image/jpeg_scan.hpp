// Puts our reader of Huffman codes in the place of libjpeg-turbo's, in which a crop's decoding
// would spend most of its time. All the arithmetic on pixels stays the library's.
#pragma once

#include <vector>

#include "huffman.hpp"
#include "jpeg_library.hpp"

namespace ringloader::image {

class JpegScan {
 public:
  /// Whether the file has a plain scan, and the library is a version whose insides we know.
  static bool suits(const jpeg_decompress_struct& state);

  /// For a decompressor that has started, and has yet to read a row. `left` and `width` are what
  /// jpeg_crop_scanline() has made of them. It may read rows only while this object lives.
  JpegScan(Decompressor& decompressor, JDIMENSION left, JDIMENSION width);

  bool has_failed() const { return reader_.has_failed(); }

 private:
  static boolean read_mcu(j_decompress_ptr state, JBLOCKROW* arrays);

  ScanReader reader_;
  std::vector<HuffmanTable> tables_;
  std::vector<ScanReader::Block> blocks_;
  // These count MCUs.
  JDIMENSION column_ = 0, first_column_ = 0, last_column_ = 0;
};

}  // namespace ringloader::image
