#include "ringloader/ipc/library_opens.hpp"

namespace ringloader::ipc {

bool observe_library_opens(OpenObserver /*observer*/, const void* /*except*/) {
  return false;
}

}  // namespace ringloader::ipc
