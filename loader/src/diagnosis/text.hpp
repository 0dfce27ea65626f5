// Numbers in the sentences and the table.
#pragma once

#include <iomanip>
#include <locale>
#include <sstream>
#include <string>

namespace ringloader::engine::text {

struct Fixed {
  double value;
  int decimals;

  friend std::ostream& operator<<(std::ostream& stream, Fixed number) {
    return stream << std::fixed << std::setprecision(number.decimals) << number.value;
  }
};

template <typename... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

inline std::string percent(double share) {
  return join(Fixed{100 * share, 0}, "%");
}

inline std::string duration(double seconds) {
  return seconds >= 1 ? join(Fixed{seconds, 2}, " s") : join(Fixed{seconds * 1e3, 0}, " ms");
}

}  // namespace ringloader::engine::text
