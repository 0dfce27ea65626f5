#include <atomic>
#include <cwchar>

#include "ringloader/ipc/doorbell.hpp"
#include "ringloader/ipc/open_files.hpp"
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

// Exits with 0 if ringloader's variables are in their places, and the inherited one is gone.
const Role kSorted("sorted", [](InheritedHandle) {
  std::wstring last;
  for (const wchar_t* next = ::GetEnvironmentStringsW(); *next != L'\0';
       next += std::wcslen(next) + 1) {
    const std::wstring name(next, std::wcscspn(next + 1, L"=") + 1);
    const bool rises =
        ::CompareStringOrdinal(last.c_str(), -1, name.c_str(), -1, TRUE) == CSTR_LESS_THAN;
    if ((name.starts_with(L"RING") && !rises) || name == L"ringloader_worker") return 1;
    last = name;
  }
  return 0;
});

}  // namespace

TEST_CASE("a child's variable takes the place of an inherited one, in a sorted block") {
  set_environment("ringloader_worker", "1 4");
  const int code = kSorted.start(Doorbell().handle()).reap();
  set_environment("ringloader_worker", "");
  CHECK(code == 0);
}

TEST_CASE("open files are listed while another thread waits in a read of a pipe") {
  HANDLE read_end = nullptr;
  HANDLE write_end = nullptr;
  REQUIRE(::CreatePipe(&read_end, &write_end, nullptr, 0) != 0);
  std::thread reader([&] {
    char byte = 0;
    DWORD count = 0;
    ::ReadFile(read_end, &byte, 1, &count, nullptr);
  });
  ::Sleep(100);
  const std::set<FileId> before = open_files();
  HANDLE file = ::CreateFileW(L"open_files.tmp", GENERIC_WRITE, 0, nullptr, CREATE_ALWAYS,
                              FILE_FLAG_DELETE_ON_CLOSE, nullptr);
  CHECK_FALSE(std::ranges::includes(before, open_files()));
  ::CloseHandle(file);
  ::CloseHandle(write_end);
  reader.join();
  ::CloseHandle(read_end);
}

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
