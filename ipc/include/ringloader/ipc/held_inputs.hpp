// What this process can read without opening anything, and what others can change meanwhile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace ringloader::ipc {

struct SharedRange {
  std::string id;    ///< The same in each process that maps this range.
  std::string name;  ///< Of its file.
  std::uintptr_t address = 0;
  std::size_t size = 0;
  bool is_writable = false;

  /// Nothing for a device's memory, or if a page cannot be read.
  std::optional<std::vector<std::byte>> read() const;
};

/// It leaves out ringloader's own memory, and the standard streams.
struct HeldInputs {
  std::vector<std::string> files;  ///< Those that are open for reading, or mapped read-only.
  std::vector<SharedRange> memory;
  bool has_nameless_file = false;
};

/// On Windows it gives nothing.
std::optional<HeldInputs> held_inputs();

}  // namespace ringloader::ipc
