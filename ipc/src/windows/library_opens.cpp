#include "ringloader/ipc/library_opens.hpp"

namespace ringloader::ipc {

bool observe_library_opens(const FileObserver& /*observer*/) {
  return false;
}

std::string name_of_descriptor(int /*descriptor*/) {
  return {};
}

}  // namespace ringloader::ipc
