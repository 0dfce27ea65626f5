#include "huffman.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace ringloader::image {
namespace {

// A scan lists a block's coefficients along its diagonals, up and down in turn.
constexpr auto kZigzag = [] {
  std::array<std::uint8_t, 64> places{};
  std::size_t count = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int step = 0; step <= diagonal; ++step) {
      const int row = diagonal % 2 == 0 ? diagonal - step : step, column = diagonal - row;
      if (row < 8 && column < 8) places[count++] = static_cast<std::uint8_t>((8 * row) + column);
    }
  }
  return places;
}();

// A value that begins with a zero is negative, and has its bits inverted.
inline int value_of(HuffmanTable::Symbol symbol, std::uint64_t bits) {
  const int ones = (1 << symbol.size) - 1;
  const int value = static_cast<int>(bits >> (64 - symbol.bits) % 64) & ones;
  return value - (ones & -static_cast<int>(2 * value <= ones));
}

inline bool is_whole_block(unsigned done) {
  return done == 64 || done > HuffmanTable::kEndOfBlock;
}

// Each symbol is looked up before the bits are filled, so that the two overlap in time.
inline bool read_ac(const HuffmanTable& table, ScanBits& bits, std::int16_t* block) {
  unsigned done = 1;
  while (done < 64) {
    const HuffmanTable::Symbol symbol = table.next(bits.peek());
    bits.fill();
    const int value = value_of(symbol, bits.peek());
    bits.drop(symbol.bits);
    done += symbol.advance;
    if (done > 64) break;
    block[kZigzag[done - 1]] = static_cast<std::int16_t>(value);
  }
  return is_whole_block(done);
}

inline bool skip_ac(const HuffmanTable& table, ScanBits& bits) {
  unsigned done = 1;
  while (done < 64) {
    const HuffmanTable::Symbol pair = table.next_pair(bits.peek(), done);
    bits.fill();
    bits.drop(pair.bits);
    done += pair.advance;
  }
  return is_whole_block(done);
}

}  // namespace

inline void ScanBits::fill() {
  const auto byte = [next = next_](int at) { return std::uint64_t{next[at]} << (56 - 8 * at); };
  bits_ |=
      (byte(0) | byte(1) | byte(2) | byte(3) | byte(4) | byte(5) | byte(6) | byte(7)) >> count_;
  next_ += (63 - count_) / 8;
  count_ |= 56;
}

HuffmanTable::HuffmanTable(std::span<const std::uint8_t, 16> counts,
                           std::span<const std::uint8_t, 256> symbols, bool is_ac)
    : counts_(counts), symbols_(symbols), is_ac_(is_ac) {
  // Codes count upwards, so each takes the next entries.
  for (unsigned length = 1; length <= kShort; ++length) {
    const unsigned entries = 1U << (kShort - length);
    for (unsigned code = 0; code < counts[length - 1]; ++code, short_end_ += entries) {
      std::fill_n(singles_.data() + short_end_, entries, symbol_at(short_codes_++, length));
    }
  }
  for (unsigned at = 0; is_ac && at < short_end_; ++at) {
    Symbol& pair = pairs_[at] = singles_[at];
    const Symbol second = singles_[(std::size_t{at} << pair.bits) % singles_.size()];
    if (pair.advance != kEndOfBlock && unsigned{pair.bits} + second.bits - second.size <= kShort) {
      pair.first_advance = pair.advance;
      pair.bits = static_cast<std::uint8_t>(pair.bits + second.bits);
      pair.advance = static_cast<std::uint8_t>(pair.advance + second.advance);
    }
  }
}

// An AC symbol holds a number of zeros and a size. With no size, only 15 zeros leave a block open.
HuffmanTable::Symbol HuffmanTable::symbol_at(unsigned place, unsigned length) const {
  const unsigned zeros = symbols_[place] / 16U, size = symbols_[place] % 16U;
  const bool is_end = is_ac_ && size == 0 && zeros != 15;
  return {static_cast<std::uint8_t>(length + size),
          is_end ? kEndOfBlock : static_cast<std::uint8_t>(zeros + 1),
          static_cast<std::uint8_t>(size), 0};
}

inline HuffmanTable::Symbol HuffmanTable::next(std::uint64_t bits) const {
  const Symbol& symbol = singles_[bits >> (64 - kShort)];
  if (symbol.bits == 0) [[unlikely]] {
    return next_long(bits);
  }
  return symbol;
}

inline HuffmanTable::Symbol HuffmanTable::next_pair(std::uint64_t bits, unsigned done) const {
  const Symbol& pair = pairs_[bits >> (64 - kShort)];
  if (pair.bits == 0 || done + pair.first_advance >= 64) [[unlikely]] {
    return next(bits);
  }
  return pair;
}

HuffmanTable::Symbol HuffmanTable::next_long(std::uint64_t bits) const {
  unsigned place = short_codes_, first_code = short_end_;
  for (unsigned length = kShort + 1; length <= 16; ++length) {
    first_code *= 2;
    const unsigned offset = static_cast<unsigned>(bits >> (64 - length)) - first_code;
    if (offset < counts_[length - 1]) return symbol_at(place + offset, length);
    place += counts_[length - 1];
    first_code += counts_[length - 1];
  }
  return {0, kNoSuchCode, 0, 0};
}

ScanReader::ScanReader(std::span<const std::uint8_t> scan) : scan_(scan) {}

// The scan ends at the first marker. Zeros follow it in the window.
void ScanReader::top_up() {
  const auto kept = static_cast<std::size_t>(end_ - bits_.next_);
  std::memmove(window_.data(), bits_.next_, kept);
  bits_.next_ = window_.data();
  end_ = window_.data() + kept;
  const std::uint8_t* const full = window_.data() + (window_.size() - kReach);
  while (!scan_.empty() && end_ < full) {
    std::size_t size = std::min(scan_.size(), static_cast<std::size_t>(full - end_));
    const auto* escape = static_cast<const std::uint8_t*>(std::memchr(scan_.data(), 0xFF, size));
    if (escape != nullptr) size = static_cast<std::size_t>(escape - scan_.data()) + 1;
    const bool is_marker = escape != nullptr && (size == scan_.size() || scan_[size] != 0);
    end_ = std::copy_n(scan_.data(), is_marker ? size - 1 : size, end_);
    scan_ = scan_.subspan(is_marker ? scan_.size() : size + (escape != nullptr ? 1 : 0));
  }
  if (scan_.empty()) std::fill_n(end_, kReach, std::uint8_t{0});
}

void ScanReader::read(std::span<const Block> blocks, std::int16_t (*const* arrays)[64]) {
  if (has_failed_) return;
  if (!scan_.empty() && static_cast<std::size_t>(end_ - bits_.next_) < kReach) top_up();
  ScanBits bits = bits_;  // A local copy stays in registers.
  bool is_sound = true;
  for (const Block& block : blocks) {
    bits.fill();
    const HuffmanTable::Symbol symbol = block.dc->next(bits.peek());
    const int dc = last_dc_[block.component] += value_of(symbol, bits.peek());
    bits.drop(symbol.bits);
    is_sound &= symbol.advance == 1 && std::abs(dc) < 1 << 15;
    if (arrays == nullptr) {
      is_sound &= skip_ac(*block.ac, bits);
    } else {
      std::int16_t* const array = **arrays++;
      array[0] = static_cast<std::int16_t>(dc);
      is_sound &= read_ac(*block.ac, bits, array);
    }
  }
  bits_ = bits;
  has_failed_ = !is_sound || 8 * (bits.next_ - end_) > static_cast<std::ptrdiff_t>(bits.count_);
}

}  // namespace ringloader::image
