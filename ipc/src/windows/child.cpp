#include <array>
#include <cwchar>
#include <memory>
#include <stdexcept>
#include <vector>

#include "inherited_handle.hpp"
#include "ringloader/ipc/process.hpp"
#include "win32.hpp"

namespace ringloader::ipc {
namespace {

constexpr DWORD kLongestPath = 32768;

// Ends with the two nulls that close a block: its last entry's, and the string's own.
std::wstring environment_with(const std::string& entry) {
  std::wstring block(entry.begin(), entry.end());
  block += L'\0';
  wchar_t* inherited = ::GetEnvironmentStringsW();
  for (const wchar_t* next = inherited; *next != L'\0'; next += std::wcslen(next) + 1) {
    block.append(next) += L'\0';
  }
  ::FreeEnvironmentStringsW(inherited);
  return block;
}

Handle inheritable_copy(HANDLE handle) {
  if (handle == nullptr || handle == INVALID_HANDLE_VALUE) return {};
  return own(duplicate(::GetCurrentProcess(), handle, ::GetCurrentProcess(), true));
}

// Keeps a child from inheriting any handle but those listed.
class InheritOnly {
 public:
  explicit InheritOnly(std::vector<HANDLE> handles) : handles_(std::move(handles)) {
    SIZE_T size = 0;
    ::InitializeProcThreadAttributeList(nullptr, 1, 0, &size);
    memory_.resize(size);
    if (::InitializeProcThreadAttributeList(list(), 1, 0, &size) == 0 ||
        ::UpdateProcThreadAttribute(list(), 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST,
                                    static_cast<void*>(handles_.data()),
                                    handles_.size() * sizeof(HANDLE), nullptr, nullptr) == 0) {
      throw_os_error("list the handles of a worker");
    }
  }
  InheritOnly(const InheritOnly&) = delete;
  ~InheritOnly() { ::DeleteProcThreadAttributeList(list()); }

  LPPROC_THREAD_ATTRIBUTE_LIST list() {
    return reinterpret_cast<LPPROC_THREAD_ATTRIBUTE_LIST>(memory_.data());
  }

 private:
  std::vector<HANDLE> handles_;
  std::vector<std::byte> memory_;
};

}  // namespace

bool Child::can_fork() {
  return false;
}

Child Child::fork(const std::function<int()>& /*body*/) {
  throw std::invalid_argument("ringloader cannot fork workers on Windows: spawn them");
}

Child Child::rerun(const Handle& inherited) {
  const Handle left = inheritable_copy(raw(inherited));
  if (!left) throw_os_error("copy a handle for a worker");
  const Handle output = inheritable_copy(::GetStdHandle(STD_OUTPUT_HANDLE));
  const Handle errors = inheritable_copy(::GetStdHandle(STD_ERROR_HANDLE));
  std::vector<HANDLE> handles;
  for (const Handle* handle : {&left, &output, &errors}) {
    if (*handle) handles.push_back(raw(*handle));
  }
  InheritOnly attributes(std::move(handles));

  STARTUPINFOEXW startup{};
  startup.StartupInfo.cb = sizeof startup;
  startup.StartupInfo.dwFlags = STARTF_USESTDHANDLES;
  startup.StartupInfo.hStdOutput = output ? raw(output) : nullptr;
  startup.StartupInfo.hStdError = errors ? raw(errors) : nullptr;
  startup.lpAttributeList = attributes.list();

  std::wstring program(kLongestPath, L'\0');
  ::GetModuleFileNameW(nullptr, program.data(), kLongestPath);
  std::wstring command_line = ::GetCommandLineW();
  std::wstring environment = environment_with(worker_variable(left.native()));
  PROCESS_INFORMATION started{};
  if (::CreateProcessW(program.c_str(), command_line.data(), nullptr, nullptr, TRUE,
                       CREATE_UNICODE_ENVIRONMENT | EXTENDED_STARTUPINFO_PRESENT,
                       environment.data(), nullptr, &startup.StartupInfo, &started) == 0) {
    throw_os_error("run this program again as a worker");
  }
  ::CloseHandle(started.hThread);
  return {started.dwProcessId, own(started.hProcess)};
}

int Child::reap() {
  DWORD code = 0;
  ::WaitForSingleObject(raw(handle_), INFINITE);
  ::GetExitCodeProcess(raw(handle_), &code);
  handle_ = {};
  return static_cast<int>(code);
}

std::optional<InheritedHandle> take_inherited_handle() {
  std::array<char, 64> value{};
  ::GetEnvironmentVariableA(kWorkerVariable, value.data(), static_cast<DWORD>(value.size()));
  ::SetEnvironmentVariableA(kWorkerVariable, nullptr);
  return parse_worker_variable(value.data());
}

}  // namespace ringloader::ipc
