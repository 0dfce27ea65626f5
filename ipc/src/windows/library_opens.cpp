#include "ringloader/ipc/library_opens.hpp"

namespace ringloader::ipc {

bool observe_library_opens(const FileObserver& /*observer*/) {
  return false;
}

std::string name_of_descriptor(int /*descriptor*/) {
  return {};
}

std::string target_of_link(const std::string& /*name*/) {
  return {};
}

}  // namespace ringloader::ipc
