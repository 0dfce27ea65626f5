#include "jpeg_scan.hpp"

#include <algorithm>
#include <array>
#include <string_view>

namespace ringloader::image {
namespace {

// How the library's `jpeg_entropy_decoder` begins. Only its internal header, jpegint.h, says so.
struct EntropyDecoder {
  void (*start_pass)(j_decompress_ptr);
  boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW*);
};

// The library tells its age only in a message. Ours has been tested in 2.1.5 to 3.2.0.
bool is_known_library(const jpeg_error_mgr& errors) {
  const auto is_known = [](const char* message) {
    const std::string_view text = message == nullptr ? "" : message;
    const std::size_t name = text.find(" The libjpeg-turbo Project");
    if (name == std::string_view::npos || name < 4) return false;
    const std::string_view year = text.substr(name - 4, 4);
    return year >= "2023" && year <= "2026";
  };
  return std::any_of(errors.jpeg_message_table,
                     errors.jpeg_message_table + errors.last_jpeg_message, is_known);
}

}  // namespace

bool JpegScan::suits(const jpeg_decompress_struct& state) {
  static const bool is_known = is_known_library(*state.err);
  return is_known && state.restart_interval == 0 && state.progressive_mode == FALSE &&
         state.arith_code == FALSE && state.blocks_in_MCU <= ScanReader::kMostBlocks;
}

JpegScan::JpegScan(Decompressor& decompressor, JDIMENSION left, JDIMENSION width)
    : reader_({decompressor.state.src->next_input_byte, decompressor.state.src->bytes_in_buffer}) {
  jpeg_decompress_struct& state = decompressor.state;
  // The library has checked each table that the scan uses, when it started.
  std::array<std::array<const HuffmanTable*, NUM_HUFF_TBLS>, 2> made{};
  tables_.reserve(std::size_t{2} * state.comps_in_scan);
  const auto table = [&](bool is_ac, int number) {
    const JHUFF_TBL& given = *(is_ac ? state.ac_huff_tbl_ptrs : state.dc_huff_tbl_ptrs)[number];
    const HuffmanTable*& ours = made[is_ac ? 1 : 0][number];
    if (ours == nullptr) {
      ours = &tables_.emplace_back(std::span(given.bits).last<16>(), given.huffval, is_ac);
    }
    return ours;
  };
  for (const int component : std::span(state.MCU_membership).first(state.blocks_in_MCU)) {
    const jpeg_component_info& info = *state.cur_comp_info[component];
    blocks_.push_back({table(false, info.dc_tbl_no), table(true, info.ac_tbl_no), component});
  }
  const JDIMENSION mcu_width = DCTSIZE * state.max_h_samp_factor;
  first_column_ = left / mcu_width;
  last_column_ = (left + width - 1) / mcu_width;
  decompressor.scan = this;
  reinterpret_cast<EntropyDecoder*>(state.entropy)->decode_mcu = &read_mcu;
}

// The library gives no arrays for the rows that it skips, and ignores those beside the crop.
boolean JpegScan::read_mcu(j_decompress_ptr state, JBLOCKROW* arrays) {
  JpegScan& scan = *static_cast<Decompressor*>(state->client_data)->scan;
  const bool is_needed = scan.column_ >= scan.first_column_ && scan.column_ <= scan.last_column_;
  scan.reader_.read(scan.blocks_, is_needed ? arrays : nullptr);
  if (++scan.column_ == state->MCUs_per_row) scan.column_ = 0;
  return TRUE;
}

}  // namespace ringloader::image
