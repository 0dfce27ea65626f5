// Reads the Huffman codes of a sequential JPEG scan, as annex F of ITU-T T.81 defines them. They
// are lossless, so every reader finds the same coefficients. This one has few branches, and passes
// quickly over the blocks that lie outside a crop.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace ringloader::image {

/// The bits of a scan that come next.
class ScanBits {
 public:
  explicit ScanBits(const std::uint8_t* next) : next_(next) {}

  /// The next bit is the highest. At least 25 are there after `drop`, and 56 after `fill`.
  std::uint64_t peek() const { return bits_; }
  /// It reads eight bytes.
  void fill();
  /// At most 31, after a `fill`.
  void drop(unsigned count) {
    bits_ <<= count;
    count_ -= count;
  }

 private:
  friend class ScanReader;

  const std::uint8_t* next_;  // The first byte that is not wholly among the bits.
  std::uint64_t bits_ = 0;
  unsigned count_ = 0;
};

class HuffmanTable {
 public:
  /// A code, and the bits of the value that follow it.
  struct Symbol {
    std::uint8_t bits;     ///< Of both. In the table, 0 stands for a code that is too long for it.
    std::uint8_t advance;  ///< The coefficients that it stands for, or one of the two below.
    std::uint8_t size;     ///< The bits of the value.
    std::uint8_t first_advance;  ///< In a pair, that of its first symbol.
  };
  static constexpr std::uint8_t kNoSuchCode = 64, kEndOfBlock = 128;

  /// `counts` says how many codes each length has. The caller has checked that there is room for
  /// them, and that no symbol of a DC table is above 15.
  HuffmanTable(std::span<const std::uint8_t, 16> counts, std::span<const std::uint8_t, 256> symbols,
               bool is_ac);

  Symbol next(std::uint64_t bits) const;
  /// For an AC table. The bits and the advance are those of two symbols, if they are short and the
  /// first does not end the block, of which `done` coefficients have been read.
  Symbol next_pair(std::uint64_t bits, unsigned done) const;

 private:
  static constexpr unsigned kShort = 10;  // Codes of up to this length are looked up.

  Symbol symbol_at(unsigned place, unsigned length) const;
  Symbol next_long(std::uint64_t bits) const;

  std::span<const std::uint8_t, 16> counts_;
  std::span<const std::uint8_t, 256> symbols_;
  bool is_ac_;
  unsigned short_codes_ = 0;  // Their number.
  unsigned short_end_ = 0;    // The entries that they fill.
  std::array<Symbol, 1 << kShort> singles_{};
  std::array<Symbol, 1 << kShort> pairs_{};
};

/// Reads a scan without restart markers.
class ScanReader {
 public:
  static constexpr int kMostBlocks = 10;

  struct Block {
    const HuffmanTable* dc;
    const HuffmanTable* ac;
    int component;  ///< From 0 to 3.
  };

  /// `scan` begins with the first code, and may go on beyond the last.
  explicit ScanReader(std::span<const std::uint8_t> scan);
  ScanReader(const ScanReader&) = delete;

  /// Reads the blocks of one MCU, which is the unit that repeats, into arrays of 64 zeros. With no
  /// arrays, it only passes over them.
  void read(std::span<const Block> blocks, std::int16_t (*const* arrays)[64]);
  /// It has met something that no encoder writes, and has read nothing since.
  bool has_failed() const { return has_failed_; }

 private:
  // What the longest MCU takes, and what ScanBits reads ahead.
  static constexpr std::size_t kReach = (kMostBlocks * 64 * 4) + 32;

  void top_up();

  std::span<const std::uint8_t> scan_;  // What has yet to go into the window.
  // Bytes of the scan, without the zero that follows each 0xFF.
  std::array<std::uint8_t, 5 * kReach> window_{};
  std::uint8_t* end_ = window_.data();
  ScanBits bits_{window_.data()};
  std::array<int, 4> last_dc_{};
  bool has_failed_ = false;
};

}  // namespace ringloader::image
