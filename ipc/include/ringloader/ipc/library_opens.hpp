// Tells which files the native libraries of this process open, such as HDF5 or OpenCV.
#pragma once

namespace ringloader::ipc {

/// With kReplace, nothing will be read from what the file holds now.
enum class FileUse { kRead, kUpdate, kReplace };

/// It is called before the file is opened, on the thread that opens it.
using OpenObserver = void (*)(const char* name, FileUse use);

/// From now on, the libraries that are loaded call `observer` when they open a file by name. The
/// one that holds the address `except` does not. Returns whether any library is new since the last
/// call. On Windows it does nothing.
bool observe_library_opens(OpenObserver observer, const void* except);

}  // namespace ringloader::ipc
