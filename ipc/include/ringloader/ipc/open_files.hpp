// The files on disk that this process holds open, and so may have locked.
#pragma once

#include <cstdint>
#include <set>
#include <utility>

namespace ringloader::ipc {

/// A volume, and a file's number on it.
using FileId = std::pair<std::uint64_t, std::uint64_t>;

std::set<FileId> open_files();

/// Closes them all, behind their owners' backs, but for the standard streams. False if a lock may
/// outlast that, as one does whose file is mapped.
bool close_open_files();

}  // namespace ringloader::ipc
