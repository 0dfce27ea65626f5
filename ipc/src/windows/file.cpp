#include "ringloader/ipc/file.hpp"

#include "win32.hpp"
// These need windows.h before them.
#include <aclapi.h>
#include <sddl.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace ringloader::ipc {
namespace {

using LocalMemory = std::unique_ptr<void, decltype(&::LocalFree)>;

constexpr std::size_t kMostInOneCall = std::size_t{1} << 30;
// Windows's locks also bar reading and writing, so the locked byte lies beyond any content.
constexpr std::uint64_t kLockedByte = std::uint64_t{1} << 62;

Handle open_file(const wchar_t* name, DWORD access, DWORD creation, DWORD flags = 0) {
  HANDLE file = ::CreateFileW(name, access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                              nullptr, creation, FILE_ATTRIBUTE_NORMAL | flags, nullptr);
  return file != INVALID_HANDLE_VALUE ? own(file) : Handle();
}

OVERLAPPED position_at(std::uint64_t offset) {
  OVERLAPPED position{};
  position.Offset = static_cast<DWORD>(offset);
  position.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return position;
}

std::int64_t nanoseconds_since_1970(LARGE_INTEGER time) {
  constexpr std::int64_t kTicksBefore1970 = 116'444'736'000'000'000;
  return time.QuadPart > kTicksBefore1970 ? (time.QuadPart - kTicksBefore1970) * 100 : 0;
}

class ThisUser {
 public:
  ThisUser() {
    HANDLE opened = nullptr;
    ::OpenProcessToken(::GetCurrentProcess(), TOKEN_QUERY, &opened);
    const Handle token = own_or_throw(opened, "identify the user");
    auto size = static_cast<DWORD>(buffer_.size());
    if (::GetTokenInformation(raw(token), TokenUser, buffer_.data(), size, &size) == 0) {
      throw_os_error("identify the user");
    }
  }

  PSID sid() const { return reinterpret_cast<const TOKEN_USER*>(buffer_.data())->User.Sid; }

  bool trusts(PSID other) const {
    const auto is_other = [&](WELL_KNOWN_SID_TYPE kind) {
      return ::IsWellKnownSid(other, kind) != 0;
    };
    return ::EqualSid(other, sid()) != 0 || is_other(WinLocalSystemSid) ||
           is_other(WinBuiltinAdministratorsSid) || is_other(WinCreatorOwnerSid) ||
           is_other(WinCreatorOwnerRightsSid);
  }

 private:
  std::vector<std::byte> buffer_ =
      std::vector<std::byte>(sizeof(TOKEN_USER) + SECURITY_MAX_SID_SIZE);
};

}  // namespace

std::optional<FileStamp> stamp_of(const std::string& name, std::uint64_t* /*inode*/) {
  const auto length = static_cast<int>(name.size());
  std::wstring wide(name.size(), L'\0');
  wide.resize(static_cast<std::size_t>(
      ::MultiByteToWideChar(CP_UTF8, 0, name.data(), length, wide.data(), length)));
  if (wide.starts_with(L"\\\\.\\")) return std::nullopt;  // To open a pipe would connect to it.
  const Handle file =
      open_file(wide.c_str(), FILE_READ_ATTRIBUTES, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
  if (!file) return FileStamp();
  FILE_BASIC_INFO times{};
  FILE_STANDARD_INFO sizes{};
  if (::GetFileType(raw(file)) != FILE_TYPE_DISK ||
      ::GetFileInformationByHandleEx(raw(file), FileBasicInfo, &times, sizeof times) == 0 ||
      ::GetFileInformationByHandleEx(raw(file), FileStandardInfo, &sizes, sizeof sizes) == 0) {
    return std::nullopt;
  }
  return FileStamp{sizes.EndOfFile.QuadPart, nanoseconds_since_1970(times.LastWriteTime),
                   nanoseconds_since_1970(times.ChangeTime)};
}

bool is_folder(const std::string& name) {
  std::error_code ignored;
  return std::filesystem::is_directory(std::u8string(name.begin(), name.end()), ignored);
}

// MinGW's last_write_time() sets whole seconds.
void touch(const std::filesystem::path& path) {
  const Handle file = open_file(path.c_str(), FILE_WRITE_ATTRIBUTES, OPEN_EXISTING);
  FILETIME now{};
  ::GetSystemTimePreciseAsFileTime(&now);
  if (file) ::SetFileTime(raw(file), nullptr, nullptr, &now);
}

std::string name_of(const std::filesystem::path& path) {
  const std::u8string name = path.u8string();
  return {name.begin(), name.end()};
}

std::optional<File> File::open_to_read(const std::filesystem::path& path) {
  Handle handle = open_file(path.c_str(), GENERIC_READ, OPEN_EXISTING);
  if (!handle) return std::nullopt;
  return File(std::move(handle));
}

File File::open_to_write(const std::filesystem::path& path) {
  const std::string need = "write " + name_of(path);
  Handle handle = open_file(path.c_str(), GENERIC_READ | GENERIC_WRITE, OPEN_ALWAYS);
  if (!handle) throw_os_error(need);
  return File(std::move(handle));
}

std::uint64_t File::size() const {
  LARGE_INTEGER size{};
  if (::GetFileSizeEx(raw(handle_), &size) == 0) throw_os_error("inspect a file");
  return static_cast<std::uint64_t>(size.QuadPart);
}

void File::resize(std::uint64_t size) const {
  FILE_END_OF_FILE_INFO end{};
  end.EndOfFile.QuadPart = static_cast<LONGLONG>(size);
  if (::SetFileInformationByHandle(raw(handle_), FileEndOfFileInfo, &end, sizeof end) == 0) {
    throw_os_error("write to the disk");
  }
}

bool File::read(std::uint64_t offset, std::span<std::byte> target) const {
  for (std::size_t done = 0; done < target.size();) {
    OVERLAPPED position = position_at(offset + done);
    const auto wanted = static_cast<DWORD>(std::min(target.size() - done, kMostInOneCall));
    DWORD count = 0;
    if (::ReadFile(raw(handle_), target.data() + done, wanted, &count, &position) == 0 ||
        count == 0) {
      return false;
    }
    done += count;
  }
  return true;
}

void File::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  for (std::size_t done = 0; done < bytes.size();) {
    OVERLAPPED position = position_at(offset + done);
    const auto wanted = static_cast<DWORD>(std::min(bytes.size() - done, kMostInOneCall));
    DWORD count = 0;
    if (::WriteFile(raw(handle_), bytes.data() + done, wanted, &count, &position) == 0 ||
        count == 0) {
      throw_os_error("write to the disk");
    }
    done += count;
  }
}

void File::lock() const {
  OVERLAPPED position = position_at(kLockedByte);
  if (::LockFileEx(raw(handle_), LOCKFILE_EXCLUSIVE_LOCK, 0, 1, 0, &position) == 0) {
    throw_os_error("lock a file");
  }
}

void File::unlock() const {
  OVERLAPPED position = position_at(kLockedByte);
  ::UnlockFileEx(raw(handle_), 0, 1, 0, &position);
}

void create_private_folder(const std::filesystem::path& path) {
  const std::string need = "create " + name_of(path);
  wchar_t* user = nullptr;
  if (::ConvertSidToStringSidW(ThisUser().sid(), &user) == 0) throw_os_error(need);
  const LocalMemory user_text(user, &::LocalFree);
  // All access for the system and the user, passed on to what is inside, and nothing inherited.
  const std::wstring rights = L"D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;" + std::wstring(user) + L")";
  SECURITY_ATTRIBUTES security{sizeof security, nullptr, FALSE};
  if (::ConvertStringSecurityDescriptorToSecurityDescriptorW(
          rights.c_str(), SDDL_REVISION_1, &security.lpSecurityDescriptor, nullptr) == 0) {
    throw_os_error(need);
  }
  const LocalMemory descriptor(security.lpSecurityDescriptor, &::LocalFree);
  if (::CreateDirectoryW(path.c_str(), &security) == 0 &&
      ::GetLastError() != ERROR_ALREADY_EXISTS) {
    throw_os_error(need);
  }
}

bool others_can_write(const std::filesystem::path& path) {
  const std::string need = "inspect " + name_of(path);
  PSID owner = nullptr;
  PACL rules = nullptr;
  PSECURITY_DESCRIPTOR found = nullptr;
  const DWORD error = ::GetNamedSecurityInfoW(
      path.c_str(), SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION, &owner,
      nullptr, &rules, nullptr, &found);
  if (error != ERROR_SUCCESS) {
    ::SetLastError(error);
    throw_os_error(need);
  }
  const LocalMemory descriptor(found, &::LocalFree);
  const ThisUser user;
  if (rules == nullptr || owner == nullptr || !user.trusts(owner)) return true;
  constexpr DWORD kWriting = FILE_ADD_FILE | FILE_ADD_SUBDIRECTORY | FILE_DELETE_CHILD | WRITE_DAC |
                             WRITE_OWNER | GENERIC_WRITE | GENERIC_ALL;
  for (DWORD place = 0; place < rules->AceCount; ++place) {
    void* entry = nullptr;
    if (::GetAce(rules, place, &entry) == 0) return true;
    auto* rule = static_cast<ACCESS_ALLOWED_ACE*>(entry);
    if (rule->Header.AceType == ACCESS_ALLOWED_ACE_TYPE && (rule->Mask & kWriting) != 0 &&
        !user.trusts(&rule->SidStart)) {
      return true;
    }
  }
  return false;
}

}  // namespace ringloader::ipc
