#include "ringloader/ipc/process.hpp"

#include <map>
#include <sstream>

#include "win32.hpp"

// After windows.h, which it needs.
#include <psapi.h>

namespace ringloader::ipc {
namespace {

// A job whose only handle closes when this process ends, which ends every member. Programs that a
// worker starts stay out of it.
HANDLE make_job() {
  Handle job = own_or_throw(::CreateJobObjectW(nullptr, nullptr), "create a job object");
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
  limits.BasicLimitInformation.LimitFlags =
      JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK;
  if (::SetInformationJobObject(raw(job), JobObjectExtendedLimitInformation, &limits,
                                sizeof limits) == 0) {
    throw_os_error("set up a job object");
  }
  return raw(job.release());
}

Handle open_process(ProcessId id) {
  constexpr DWORD kRights =
      SYNCHRONIZE | PROCESS_TERMINATE | PROCESS_DUP_HANDLE | PROCESS_SET_QUOTA;
  const std::string need = "open process " + std::to_string(id);
  return own_or_throw(::OpenProcess(kRights, FALSE, static_cast<DWORD>(id)), need);
}

}  // namespace

Process::Process(ProcessId id, const HandleChannel& /*channel*/)
    : id_(id), handle_(open_process(id)), waitable_{handle_.native(), Waitable::Kind::kProcess} {}

// This fails for a process that is already ending, and under a job that allows no nesting. The
// worker then still ends itself when its channel's pipe breaks.
void Process::tie_to_this_process() const {
  static HANDLE job = make_job();
  ::AssignProcessToJobObject(job, raw(handle_));
}

void Process::terminate() const {
  kill();
}

void Process::kill() const {
  ::TerminateProcess(raw(handle_), 1);
}

ProcessId this_process() {
  return ::GetCurrentProcessId();
}

std::size_t private_memory(ProcessId id) {
  const Handle process =
      own(::OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION, FALSE, static_cast<DWORD>(id)));
  PROCESS_MEMORY_COUNTERS counters{};
  if (process) ::K32GetProcessMemoryInfo(raw(process), &counters, sizeof counters);
  return counters.PagefileUsage;  // Despite its name, this is the commit charge.
}

// Most of what torch's libraries commit is never touched, so physical memory is not the limit.
std::size_t spare_private_memory() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  if (::GlobalMemoryStatusEx(&status) == 0) throw_os_error("ask how much it can commit");
  return static_cast<std::size_t>(status.ullAvailPageFile);
}

std::string environment_variable(const char* name) {
  std::string value(::GetEnvironmentVariableA(name, nullptr, 0), '\0');
  value.resize(::GetEnvironmentVariableA(name, value.data(), static_cast<DWORD>(value.size())));
  return value;
}

std::string describe_exit(int code) {
  const std::map<DWORD, const char*> crashes{{0xC0000005, " (access violation)"},
                                             {0xC0000017, " (out of memory)"},
                                             {0xC00000FD, " (stack overflow)"},
                                             {0xC0000374, " (heap corruption)"},
                                             {0xC0000409, " (abort or stack buffer overrun)"}};
  // Python's multiprocessing reports its own terminate() as -SIGTERM.
  if (code == -15) return "was terminated";
  if (code >= 0) return "exited with code " + std::to_string(code);
  const auto status = static_cast<DWORD>(code);
  const auto crash = crashes.find(status);
  std::ostringstream text;
  text << "crashed with code 0x" << std::hex << std::uppercase << status
       << (crash != crashes.end() ? crash->second : "");
  return text.str();
}

}  // namespace ringloader::ipc
