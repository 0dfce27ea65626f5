#include "ringloader/ipc/held_inputs.hpp"

namespace ringloader::ipc {

std::optional<std::vector<std::byte>> SharedRange::read() const {
  return std::nullopt;
}

std::optional<HeldInputs> held_inputs() {
  return std::nullopt;
}

}  // namespace ringloader::ipc
