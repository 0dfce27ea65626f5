#include <atomic>

#include "ringloader/ipc/doorbell.hpp"
#include "ringloader/ipc/segment.hpp"
#include "support/support.hpp"

// After Catch2, some of whose names it would redefine.
#include <windows.h>

using namespace ringloader::ipc;
using namespace ringloader::test;

namespace {

std::atomic<bool> handler_has_run = false;

// On a console of its own, so that its Ctrl-C reaches no other process.
const Role kInterrupted("interrupted", [](InheritedHandle) {
  ::FreeConsole();
  if (::AllocConsole() == 0) return 77;
  ::SetConsoleCtrlHandler(nullptr, FALSE);
  ::SetConsoleCtrlHandler(
      [](DWORD) -> BOOL {
        ::Sleep(20);
        handler_has_run = true;
        return TRUE;
      },
      TRUE);
  std::thread([] {
    ::Sleep(500);
    ::GenerateConsoleCtrlEvent(CTRL_C_EVENT, 0);
  }).detach();
  const Doorbell bell;
  const Woken woken = wait_one(bell.waitable(), patiently(), Interruptible::kYes);
  return woken.cause == Woken::Cause::kInterrupt && handler_has_run ? 0 : 1;
});

const Role kDeaf("deaf", [](InheritedHandle) -> int {
  for (;;) ::Sleep(INFINITE);
});

// Starts a child that watches nothing, ties it, and exits with its id.
const Role kTying("tying", [](InheritedHandle) {
  const auto [channel, child_end] = HandleChannel::open();
  const Child child = kDeaf.start(child_end);
  Process(child.id(), channel).tie_to_this_process();
  return static_cast<int>(child.id());
});

}  // namespace

TEST_CASE("Ctrl-C ends an interruptible wait, after the program's own handler has run") {
  const int code = kInterrupted.start(Doorbell().handle()).reap();
  if (code == 77) SKIP("no console can be made here");
  CHECK(code == 0);
}

TEST_CASE("a tied process ends with its parent") {
  const ProcessId tied = kTying.start(Doorbell().handle()).reap();
  CHECK(eventually([&] { return !is_running(tied); }));
}

TEST_CASE("pages that are committed through one view are committed in another") {
  const Segment segment = Segment::reserve(std::size_t{64} << 20);
  const Mapping first(segment);
  const Mapping second(segment);
  segment.back(first, 0, std::size_t{2} << 20);
  CHECK(segment.backed_size(second) == std::size_t{2} << 20);
}

TEST_CASE("a crash is described by its status") {
  CHECK(describe_exit(static_cast<int>(0xC0000005)) ==
        "crashed with code 0xC0000005 (access violation)");
}
