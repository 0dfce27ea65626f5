// Draws from torch's CPU generator in place. For a small image, calling torch for each number takes
// longer than the kernels do. ringloader._images.draws finds the engine, and checks these draws.
#include <array>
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
};

// The generator's lock is out of reach, and another thread could be drawing without the GIL.
bool is_only_thread() {
  return PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get())) == nullptr;
}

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
      choice = (state.draw() & 0xffffff) * 0x1p-24 < PyFloat_AS_DOUBLE(bound.ptr()) ? 1 : 0;
    } else if (const auto count = small_int(bound.ptr()); count && *count > 0) {
      choice = state.draw() % *count;
    } else {
      throw py::value_error("a bound must be a float, or a positive int");
    }
    PyTuple_SET_ITEM(choices.ptr(), place++, py::int_(choice).release().ptr());
  }
  return choices;
}

}  // namespace

void bind_draws(py::module_& module) {
  module.def("draw_choices", &draw_choices);
}

}  // namespace ringloader::python
