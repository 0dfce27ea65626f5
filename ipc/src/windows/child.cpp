#include <algorithm>
#include <array>
#include <cwchar>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "inherited_handle.hpp"
#include "ringloader/ipc/process.hpp"
#include "win32.hpp"

namespace ringloader::ipc {
namespace {

constexpr DWORD kLongestPath = 32768;

// The names of the variables for drives' current directories begin with an equals sign.
int name_length(std::wstring_view entry) {
  return static_cast<int>(std::min(entry.find(L'=', 1), entry.size()));
}

// Windows orders and matches names by their upper case, whatever the locale.
int compare_names(std::wstring_view one, std::wstring_view other) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): each has its length.
  return ::CompareStringOrdinal(one.data(), name_length(one), other.data(), name_length(other),
                                TRUE);
}

// CreateProcessW wants the entries sorted by name. The block ends with two nulls: its last entry's,
// and the string's own.
std::wstring environment_with(const std::string& entry) {
  std::vector<std::wstring> entries{std::wstring(entry.begin(), entry.end())};
  wchar_t* inherited = ::GetEnvironmentStringsW();
  if (inherited == nullptr) throw_os_error("read its environment");
  for (const wchar_t* next = inherited; *next != L'\0'; next += std::wcslen(next) + 1) {
    if (compare_names(next, entries.front()) != CSTR_EQUAL) entries.emplace_back(next);
  }
  ::FreeEnvironmentStringsW(inherited);
  std::ranges::stable_sort(entries, [](const std::wstring& one, const std::wstring& other) {
    return compare_names(one, other) == CSTR_LESS_THAN;
  });
  std::wstring block;
  for (const std::wstring& one : entries) block.append(one) += L'\0';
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
