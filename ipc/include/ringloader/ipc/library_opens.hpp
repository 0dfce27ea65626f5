// Tells which files the native code of this process uses, such as HDF5's or OpenCV's.
#pragma once

#include <string>

namespace ringloader::ipc {

/// With kTest, only the file's presence, size or times are asked for. With kReplace, nothing will
/// be read from what it holds now.
enum class FileUse { kTest, kRead, kUpdate, kReplace };

/// Each is called before the use, on the thread that makes it.
struct FileObserver {
  void (*by_name)(const char* name, FileUse use);
  /// For a read at a given place in an open file, as databases and HDF5 make them.
  void (*by_descriptor)(int descriptor) = nullptr;
  const void* hides_opens = nullptr;  ///< An address in a library that tells of all but opens.
  const void* ignored = nullptr;      ///< An address in a library that tells of nothing.
};

/// From now on, the libraries that are loaded call `observer`, which must live for ever. Returns
/// whether a library that uses files is new since the last call. On Windows it does nothing.
bool observe_library_opens(const FileObserver& observer);

/// The present name of a descriptor that an observer was given. Empty once it is closed. For a
/// file that has been deleted or replaced, it is a name that holds only in this process and its
/// forks.
std::string name_of_descriptor(int descriptor);

/// What a symbolic link holds, read without telling the observer. Empty for any other name.
std::string target_of_link(const std::string& name);

}  // namespace ringloader::ipc
