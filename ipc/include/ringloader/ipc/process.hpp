#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ringloader/ipc/handle.hpp"
#include "ringloader/ipc/handle_channel.hpp"
#include "ringloader/ipc/wait.hpp"

namespace ringloader::ipc {

/// The process at the other end of a channel, which must outlive this object.
class Process {
 public:
  Process(ProcessId id, const HandleChannel& channel);

  ProcessId id() const { return id_; }
  /// Ready once the process has ended. Only a parent may wait on it; a child calls receive().
  Waitable waitable() const { return waitable_; }

  /// Where the OS can, has it end the process when this one ends.
  void tie_to_this_process() const;
  /// Asks it to end (SIGTERM). On Windows this is kill().
  void terminate() const;
  void kill() const;

 private:
  ProcessId id_;
  Handle handle_;
  Waitable waitable_{};
};

/// A child that was started here, and not by Python's multiprocessing.
class Child {
 public:
  /// Runs `body` in a forked copy of this process, which then exits with its result. In files
  /// that are open for reading, it has an offset of its own.
  static Child fork(const std::function<int()>& body);
  /// Runs this executable again with the same arguments. There, take_inherited_handle() gives
  /// `inherited handle`.
  static Child rerun(const Handle& inherited);
  static bool can_fork();

  ProcessId id() const { return id_; }
  /// Waits for the end, once. The exit code, or the signal's number negated.
  int reap();

 private:
  Child(ProcessId id, Handle handle) : id_(id), handle_(std::move(handle)) {}

  ProcessId id_;
  Handle handle_;
};

struct InheritedHandle {
  ProcessId parent;
  Handle handle;
};

/// In a process that Child::rerun() started, the first call gives what its parent left it.
std::optional<InheritedHandle> take_inherited_handle();

ProcessId this_process();

/// The private memory of a process: on Windows its commit charge, and on Linux what is resident.
/// Zero if it has ended.
std::size_t private_memory(ProcessId id);
/// How much more of that the machine can give.
std::size_t spare_private_memory();

/// Empty if it is not set. Unlike std::getenv, on Windows it sees what another C runtime has set.
std::string environment_variable(const char* name);

/// "was killed by SIGSEGV" or "exited with code 3", from a result such as Child::reap()'s.
std::string describe_exit(int code);

}  // namespace ringloader::ipc
