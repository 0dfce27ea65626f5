#include "ringloader/ipc/signals.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "ringloader/ipc/this_process.hpp"

namespace ringloader::ipc {
namespace {

constexpr std::array kJobSignals{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2};

// A process that catches SIGTERM only to end by it also catches this real-time signal, which tells
// its workers so. It leaves the next lower one alone, unlike a program that catches every signal.
constexpr int kSignOfEnding = 63;

// Set before the handler is installed, and never freed.
struct WorkerSignals {
  pid_t worker;
  std::string parent_status;
  const std::atomic<std::uint32_t>* terminating;
};
constinit const WorkerSignals* worker_signals = nullptr;

sigset_t job_signals() {
  sigset_t set;
  ::sigemptyset(&set);
  for (const int number : kJobSignals) ::sigaddset(&set, number);
  return set;
}

// It is asked when the signal comes, since frameworks install handlers after workers have started.
bool parent_survives(int number) {
  static std::array<char, 16384> buffer;
  const Handle file(::open(worker_signals->parent_status.c_str(), O_RDONLY | O_CLOEXEC));
  const auto size = ::read(static_cast<int>(file.native()), buffer.data(), buffer.size());
  const std::string_view status(buffer.data(), size > 0 ? static_cast<std::size_t>(size) : 0);
  const auto lists = [&](std::string_view field, int one) {
    std::uint64_t mask = 0;
    if (const auto at = status.find(field); at != status.npos) {
      std::from_chars(status.data() + at + field.size(), status.data() + status.size(), mask, 16);
    }
    return ((mask >> (one - 1)) & 1) != 0;
  };
  const auto catches = [&](int one) { return lists("SigCgt:\t", one); };
  const bool ends = number == SIGTERM && catches(kSignOfEnding) && !catches(kSignOfEnding - 1);
  return lists("SigIgn:\t", number) || (catches(number) && !ends);
}

void on_job_signal(int number, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  // A child of the worker has inherited this handler, and is none of the parent's business.
  const bool fatal = ::getpid() != worker_signals->worker || info->si_pid == ::getpid() ||
                     worker_signals->terminating->load() != 0 || !parent_survives(number);
  if (fatal) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
  errno = saved_errno;
}

// Set before its handler is installed.
struct Termination {
  pid_t process = 0;
  sem_t requested{};
  void (*handler)(int) = nullptr;
};
constinit Termination termination;

void terminate_now() {
  std::signal(SIGTERM, SIG_DFL);
  ::kill(::getpid(), SIGTERM);
}

void on_termination(int number) {
  const int saved_errno = errno;
  if (::getpid() == termination.process) {
    ::sem_post(&termination.requested);
    termination.handler(number);
  } else {  // A child has inherited the handler, and none of the threads.
    terminate_now();
  }
  errno = saved_errno;
}

void await_termination(void (*last_words)()) {
  while (::sem_wait(&termination.requested) != 0) continue;
  std::this_thread::sleep_for(std::chrono::seconds(1));
  start_thread("ringloader-term", [last_words] {
    last_words();
    terminate_now();
  }).detach();
  std::this_thread::sleep_for(std::chrono::seconds(4));
  terminate_now();
}

}  // namespace

void enforce_termination(void (*last_words)()) {
  if (last_words == nullptr) {
    std::signal(kSignOfEnding, SIG_DFL);
    return;
  }
  std::signal(kSignOfEnding, [](int) {});
  if (std::exchange(termination.process, ::getpid()) != ::getpid()) {
    ::sem_init(&termination.requested, 0, 0);
    start_thread("ringloader-term", [last_words] { await_termination(last_words); }).detach();
  }
  struct sigaction action{};
  ::sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler == on_termination) return;
  termination.handler = std::exchange(action.sa_handler, on_termination);
  ::sigaction(SIGTERM, &action, nullptr);
}

void with_signals_held(const std::function<void()>& start) {
  const sigset_t held = job_signals();
  sigset_t before;
  ::pthread_sigmask(SIG_BLOCK, &held, &before);
  const auto restore = [](const sigset_t* mask) { ::pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<const sigset_t, decltype(restore)> guard(&before, restore);
  start();
}

void take_worker_signals(ProcessId parent, const std::atomic<std::uint32_t>& terminating) {
  worker_signals =
      new WorkerSignals{::getpid(), "/proc/" + std::to_string(parent) + "/status", &terminating};
  for (const int number : kJobSignals) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    if (number != SIGINT && number != SIGTERM && action.sa_handler != SIG_DFL) continue;
    action.sa_mask = job_signals();
    action.sa_flags = SA_RESTART | SA_SIGINFO;
    action.sa_sigaction = on_job_signal;
    // Unlike SIG_IGN, a handler does not survive an exec.
    if (number == SIGINT) action.sa_sigaction = [](int, siginfo_t*, void*) {};
    ::sigaction(number, &action, nullptr);
  }
  const sigset_t held = job_signals();
  ::pthread_sigmask(SIG_UNBLOCK, &held, nullptr);
}

}  // namespace ringloader::ipc
