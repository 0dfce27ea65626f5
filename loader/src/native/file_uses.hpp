// Tells a worker's input log, and the loads of a cache, which files a C++ program uses.
#pragma once

#include "ringloader/ipc/library_opens.hpp"

namespace ringloader::detail {

/// Takes in the libraries that have been loaded since the last call. False if the system does not
/// show which files they use.
bool observe_file_uses();
/// Each observed use comes here.
void note_use(const char* name, ipc::FileUse use);

/// While one lives, it says whether the files that this thread uses count as a load's sources. A
/// cache's own do not.
class CountsAsSource {
 public:
  explicit CountsAsSource(bool counts);
  CountsAsSource(const CountsAsSource&) = delete;
  ~CountsAsSource();

 private:
  bool counted_;
};

}  // namespace ringloader::detail
