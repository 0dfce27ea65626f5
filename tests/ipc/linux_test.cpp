#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>

#include "ringloader/ipc/doorbell.hpp"
#include "ringloader/ipc/fork.hpp"
#include "support/support.hpp"

using namespace ringloader::ipc;
using namespace ringloader::test;

namespace {

constexpr int kPidfdOpen = 434;

// As an old container profile does.
bool refuse_pidfd() {
  std::array<sock_filter, 4> steps{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kPidfdOpen, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{steps.size(), steps.data()};
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

int sleep_for_good() {
  for (;;) ::pause();
}

}  // namespace

TEST_CASE("without a pidfd, a death still ends a wait") {
  Child tester = Child::fork([] {
    if (!refuse_pidfd()) return 77;
    auto [channel, child_end] = HandleChannel::open();
    Child child = Child::fork(sleep_for_good);
    child_end = {};
    const Process process(child.id(), channel);
    const bool alive = wait_one(process.waitable(), Clock::now()).cause == Woken::Cause::kDeadline;
    process.kill();
    const bool seen = wait_one(process.waitable(), patiently()).cause == Woken::Cause::kReady;
    const bool by_hang_up = process.waitable().kind == Waitable::Kind::kHangUp;
    return child.reap() == -SIGKILL && alive && seen && by_hang_up ? 0 : 1;
  });
  const int code = tester.reap();
  if (code == 77) SKIP("this kernel has no seccomp filters");
  CHECK(code == 0);
}

TEST_CASE("without a pidfd, a child tells a message from its parent's hang-up") {
  Child tester = Child::fork([] {
    if (!refuse_pidfd()) return 77;
    auto ends = std::optional(HandleChannel::open());
    Child child = Child::fork([&] {
      const HandleChannel channel(std::move(ends->second));
      const Process parent(::getppid(), channel);
      const auto received = channel.receive(parent);
      return received && received->message.id == 42 && !channel.receive(parent) ? 0 : 1;
    });
    ends->first.send(Process(child.id(), ends->first), {.id = 42});
    ends.reset();
    return child.reap();
  });
  const int code = tester.reap();
  if (code == 77) SKIP("this kernel has no seccomp filters");
  CHECK(code == 0);
}

TEST_CASE("a fork during an exposure counts until the child is gone") {
  const std::uint64_t number = begin_exposure();
  Child child = Child::fork(sleep_for_good);
  CHECK(end_exposure() == number + 1);
  CHECK(living_forks() == std::vector{number});
  kill_process(child.id());
  child.reap();
  CHECK(living_forks().empty());
}

TEST_CASE("a forked child knows what it has inherited") {
  const Origin origin;
  CHECK(Child::fork([&] { return origin.inherited() ? 5 : 6; }).reap() == 5);
  CHECK_FALSE(origin.inherited());
}

TEST_CASE("a forked child reads an open file at an offset of its own") {
  std::ifstream file;
  file.rdbuf()->pubsetbuf(nullptr, 0);
  file.open("/proc/self/exe");
  file.seekg(1);
  CHECK(Child::fork([&] { return file.get(); }).reap() == 'E');
  CHECK(file.get() == 'E');
}

TEST_CASE("a signal ends an interruptible wait") {
  const auto before = std::signal(SIGUSR1, [](int) {});
  const Doorbell bell;
  std::atomic<bool> woken = false;
  std::thread sender([&, waiter = ::pthread_self()] {
    for (; !woken; std::this_thread::sleep_for(5ms)) ::pthread_kill(waiter, SIGUSR1);
  });
  CHECK(wait_one(bell.waitable(), patiently(), Interruptible::kYes).cause ==
        Woken::Cause::kInterrupt);
  CHECK(wait_one(bell.waitable(), Clock::now() + 30ms).cause == Woken::Cause::kDeadline);
  woken = true;
  sender.join();
  std::signal(SIGUSR1, before);
}

TEST_CASE("an exit is described by its signal or its code") {
  CHECK(describe_exit(-SIGSEGV) == "was killed by SIGSEGV");
  CHECK(describe_exit(3) == "exited with code 3");
  CHECK_THAT(describe_exit(-SIGKILL), ContainsSubstring("out-of-memory killer"));
}
