#include "ringloader/ipc/process.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <map>

#include "posix.hpp"
#include "ringloader/ipc/available_memory.hpp"

// The headers of RHEL 8 do not name these calls, whose numbers are the same on x86-64 and aarch64.
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_pidfd_send_signal
#define SYS_pidfd_send_signal 424
#endif

namespace ringloader::ipc {
namespace {

// Through the pidfd where there is one, since a process id may have been given out again.
void send_signal(ProcessId id, const Handle& pidfd, int number) {
  if (pidfd) {
    ::syscall(SYS_pidfd_send_signal, fd_of(pidfd), number, nullptr, 0);
  } else {
    ::kill(static_cast<pid_t>(id), number);
  }
}

}  // namespace

// Old kernels, container profiles and gVisor refuse a pidfd. The channel's hang-up then stands in.
Process::Process(ProcessId id, const HandleChannel& channel)
    : id_(id),
      handle_(::syscall(SYS_pidfd_open, static_cast<pid_t>(id), 0)),
      waitable_(handle_ ? Waitable{handle_.native(), Waitable::Kind::kProcess}
                        : Waitable{channel.handle().native(), Waitable::Kind::kHangUp}) {}

// PR_SET_PDEATHSIG fires when the forking thread ends, not the process. The child has to watch.
void Process::tie_to_this_process() const {}

void Process::terminate() const {
  send_signal(id_, handle_, SIGTERM);
}

void Process::kill() const {
  send_signal(id_, handle_, SIGKILL);
}

ProcessId this_process() {
  return ::getpid();
}

std::size_t private_memory(ProcessId id) {
  std::size_t total = 0;
  std::size_t resident = 0;
  std::size_t shared = 0;
  std::ifstream("/proc/" + std::to_string(id) + "/statm") >> total >> resident >> shared;
  return (resident - std::min(resident, shared)) * static_cast<std::size_t>(::getpagesize());
}

std::size_t spare_private_memory() {
  return available_memory();
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string describe_exit(int code) {
  if (code >= 0) return "exited with code " + std::to_string(code);
  if (code == -SIGKILL) {
    return "was killed by SIGKILL, which often comes from the out-of-memory killer";
  }
  const std::map<int, std::string> names{
      {SIGABRT, "SIGABRT"}, {SIGALRM, "SIGALRM"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
      {SIGHUP, "SIGHUP"},   {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},   {SIGPIPE, "SIGPIPE"},
      {SIGQUIT, "SIGQUIT"}, {SIGSEGV, "SIGSEGV"}, {SIGSYS, "SIGSYS"},   {SIGTERM, "SIGTERM"},
      {SIGTRAP, "SIGTRAP"}, {SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"},
      {SIGXFSZ, "SIGXFSZ"}};
  const auto name = names.find(-code);
  return "was killed by " +
         (name != names.end() ? name->second : "signal " + std::to_string(-code));
}

}  // namespace ringloader::ipc
