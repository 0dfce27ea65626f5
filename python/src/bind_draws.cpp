// Draws from torch's CPU generator in place. Calling torch for each number takes as long as some
// kernels do. ringloader._images.draws finds the engine, and checks these draws.
#include <array>
#include <cmath>
#include <cstdint>

#include "python.hpp"

namespace ringloader::python {
namespace {

// The layout is that of torch's Mersenne Twister.
struct TwisterState {
  std::uint64_t seed;
  std::int32_t left;  // One more than the words that can be drawn before all are renewed.
  bool seeded;
  std::uint32_t next;
  std::array<std::uint32_t, 624> words;

  bool has_words(std::size_t count) const {
    return left > 0 && count < static_cast<std::size_t>(left) && next + count <= words.size();
  }

  std::uint32_t draw() {
    --left;
    std::uint32_t word = words[next++];
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680;
    word ^= (word << 15) & 0xefc60000;
    return word ^ (word >> 18);
  }

  double fraction() { return (draw() & 0xffffff) * 0x1p-24; }

  void take_back(int count) {
    left += count;
    next -= count;
  }
};

// The generator's lock is out of reach, and another thread could be drawing without the GIL.
bool is_only_thread() {
  return PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get())) == nullptr;
}

// For much larger ones, some versions of torch draw two words.
constexpr std::int64_t kLargestBound = 1 << 24;

// For an int, a number below it. For a float, whether a fraction of 24 bits is below it.
// None, with nothing drawn, where torch has to draw.
py::object draw_choices(std::uintptr_t address, const py::tuple& bounds) {
  auto& state = *reinterpret_cast<TwisterState*>(address);
  if (!is_only_thread() || !state.has_words(bounds.size())) return py::none();
  py::tuple choices(bounds.size());
  Py_ssize_t place = 0;
  for (const py::handle bound : bounds) {
    std::int64_t choice = 0;
    if (PyFloat_CheckExact(bound.ptr())) {
      choice = state.fraction() < PyFloat_AS_DOUBLE(bound.ptr()) ? 1 : 0;
    } else if (const auto count = small_int(bound.ptr()); count && *count > 0) {
      if (*count > kLargestBound) {
        state.take_back(static_cast<int>(place));
        return py::none();
      }
      choice = state.draw() % *count;
    } else {
      throw py::value_error("a bound must be a float, or a positive int");
    }
    PyTuple_SET_ITEM(choices.ptr(), place++, py::int_(choice).release().ptr());
  }
  return choices;
}

// The width and height of a box with a random share of `area`, and a random logarithm of its aspect
// ratio. Torch works both out in floats, whose last bits depend on its build. So this gives a size
// only if it holds for any such error, and otherwise None, with nothing drawn.
py::object draw_size(std::uintptr_t address, double area, double least_share, double most_share,
                     double least_log, double most_log) {
  constexpr double kError = 1e-6;  // Over ten times that of one rounding.
  auto& state = *reinterpret_cast<TwisterState*>(address);
  if (!is_only_thread() || !state.has_words(2)) return py::none();
  const double share = least_share + ((most_share - least_share) * state.fraction());
  const double log = least_log + ((most_log - least_log) * state.fraction());
  const double share_error = kError * most_share;
  const double log_error = kError * (2 + std::abs(least_log) + std::abs(most_log));
  // Torch turns a number that has been rounded up to the end of its range into the range's start.
  bool is_sure = (least_share == most_share || share + share_error < most_share) &&
                 (least_log == most_log || log + log_error < most_log);
  const double least_area = area * (share - share_error) * (1 - log_error);
  const double most_area = area * (share + share_error) * (1 + log_error);
  const auto side = [&](double stretch) {
    const double length = std::ceil(std::sqrt(least_area * stretch) - 0.5);
    is_sure = is_sure && length < kLargestBound && std::sqrt(most_area * stretch) < length + 0.5;
    return is_sure ? static_cast<int>(length) : 0;
  };
  const double ratio = std::exp(log);
  const int width = side(ratio), height = side(1 / ratio);
  if (is_sure) return py::make_tuple(width, height);
  state.take_back(2);
  return py::none();
}

}  // namespace

void bind_draws(py::module_& module) {
  module.def("draw_choices", &draw_choices);
  module.def("draw_size", &draw_size);
}

}  // namespace ringloader::python
