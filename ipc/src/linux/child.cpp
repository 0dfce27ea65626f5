#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "inherited_handle.hpp"
#include "posix.hpp"
#include "ringloader/ipc/process.hpp"

namespace ringloader::ipc {
namespace {

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Not every stream: that would wait for a thread that is blocked in a read of one.
void flush_output() {
  std::fflush(stdout);
  std::fflush(stderr);
}

// Forked processes share their files' offsets, so one's seek would misplace another's read.
void reopen_input_files() {
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", no_proc)) {
    const int fd = std::stoi(entry.path().filename());
    const int flags = ::fcntl(fd, F_GETFL);
    struct stat status{};
    if ((flags & O_ACCMODE) != O_RDONLY || ::fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)) {
      continue;
    }
    if (const Handle own(::open(entry.path().c_str(), flags & ~O_NOFOLLOW)); own) {
      ::lseek(fd_of(own), ::lseek(fd, 0, SEEK_CUR), SEEK_SET);
      ::dup3(fd_of(own), fd, (::fcntl(fd, F_GETFD) & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0);
    }
  }
}

// No exception may unwind into the frames that the child shares with its parent.
[[noreturn]] void run_and_exit(const std::function<int()>& body) noexcept {
  reopen_input_files();
  const int code = body();
  flush_output();
  std::_Exit(code);
}

}  // namespace

bool Child::can_fork() {
  return true;
}

Child Child::fork(const std::function<int()>& body) {
  flush_output();  // Or both processes would write what is buffered.
  const pid_t id = ::fork();
  if (id < 0) throw_os_error("fork a worker");
  if (id == 0) run_and_exit(body);
  return {id, {}};
}

Child Child::rerun(const Handle& inherited) {
  std::vector<std::string> arguments;
  std::ifstream command_line("/proc/self/cmdline");
  for (std::string argument; std::getline(command_line, argument, '\0');) {
    arguments.push_back(argument);
  }
  // dup2 clears close-on-exec, in the child alone. `spare` reserves a number to copy to.
  const Handle spare =
      own_or_throw(::fcntl(fd_of(inherited), F_DUPFD_CLOEXEC, 3), "open a descriptor for a worker");
  std::vector<std::string> environment{worker_variable(spare.native())};
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, fd_of(inherited), fd_of(spare));
  pid_t id = 0;
  const int error =
      ::posix_spawn(&id, "/proc/self/exe", &actions, nullptr, null_terminated(arguments).data(),
                    null_terminated(environment).data());
  ::posix_spawn_file_actions_destroy(&actions);
  errno = error;
  if (error != 0) throw_os_error("run this program again as a worker");
  return {id, {}};
}

int Child::reap() {  // NOLINT(readability-make-member-function-const): it ends the child's record.
  int status = 0;
  uninterrupted([&] { return ::waitpid(static_cast<pid_t>(id_), &status, 0); });
  return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

std::optional<InheritedHandle> take_inherited_handle() {
  auto inherited = parse_worker_variable(std::getenv(kWorkerVariable));
  if (inherited) ::unsetenv(kWorkerVariable);
  return inherited;
}

}  // namespace ringloader::ipc
