// How Child::rerun() tells its child what it was left: "<parent's id> <handle>" in this variable.
#pragma once

#include <optional>
#include <sstream>
#include <string>

#include "ringloader/ipc/process.hpp"

namespace ringloader::ipc {

inline constexpr const char* kWorkerVariable = "RINGLOADER_WORKER";

inline std::string worker_variable(NativeHandle native) {
  return std::string(kWorkerVariable) + "=" + std::to_string(this_process()) + " " +
         std::to_string(native);
}

inline std::optional<InheritedHandle> parse_worker_variable(const char* value) {
  std::istringstream text(value != nullptr ? value : "");
  ProcessId parent = 0;
  NativeHandle native = 0;
  if (!(text >> parent >> native)) return std::nullopt;
  return InheritedHandle{parent, Handle::inherit(native)};
}

}  // namespace ringloader::ipc
