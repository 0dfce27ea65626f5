// A library calls open() through an entry in its global offset table. Those entries are pointed at
// functions here, which tell the observer and then call what the entry would have called.
#include "ringloader/ipc/library_opens.hpp"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "ringloader/ipc/fork.hpp"

namespace ringloader::ipc {
namespace {

constinit std::atomic<const FileObserver*> file_observer{nullptr};
constinit std::atomic<unsigned long long> libraries_seen{0};

enum Real : std::size_t { kOpen, kOpenAt, kFopen, kOpendir, kPread, kAccess, kReals };
constexpr std::array<const char*, kReals> kRealNames{"open64",  "openat64", "fopen64",
                                                     "opendir", "pread64",  "access"};
constinit std::array<std::atomic<void*>, kReals> real_functions{};

template <typename Function>
Function* real(Real which) {
  return reinterpret_cast<Function*>(real_functions[which].load());
}

void tell_observer(const char* name, FileUse use) {
  const int error = errno;
  if (name != nullptr) file_observer.load()->by_name(name, use);
  errno = error;
}

void tell_of_open(const char* name, int flags) {
  if ((flags & O_TMPFILE) == O_TMPFILE) return;
  const FileUse use = (flags & O_RDWR) != 0 ? FileUse::kUpdate : FileUse::kRead;
  tell_observer(name, (flags & (O_WRONLY | O_TRUNC | O_EXCL)) != 0 ? FileUse::kReplace : use);
}

bool takes_mode(int flags) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
}

int observed_open(const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = takes_mode(flags) ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  tell_of_open(name, flags);
  return real<int(const char*, int, ...)>(kOpen)(name, flags, mode);
}

int observed_fortified_open(const char* name, int flags) {
  return observed_open(name, flags, 0);
}

int observed_openat(int folder, const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = takes_mode(flags) ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if (folder == AT_FDCWD || name == nullptr || name[0] == '/') {
    tell_of_open(name, flags);
  } else {
    tell_of_open((name_of_descriptor(folder) + '/' + name).c_str(), flags);
  }
  return real<int(int, const char*, int, ...)>(kOpenAt)(folder, name, flags, mode);
}

std::FILE* observed_fopen(const char* name, const char* mode) {
  const FileUse use = std::strchr(mode, '+') != nullptr ? FileUse::kUpdate : FileUse::kRead;
  tell_observer(name, mode[0] == 'r' ? use : FileUse::kReplace);
  return real<std::FILE*(const char*, const char*)>(kFopen)(name, mode);
}

DIR* observed_opendir(const char* name) {
  tell_observer(name, FileUse::kRead);
  return real<DIR*(const char*)>(kOpendir)(name);
}

ssize_t observed_pread(int descriptor, void* target, std::size_t size, off_t offset) {
  const int error = errno;
  if (const auto tell = file_observer.load()->by_descriptor) tell(descriptor);
  errno = error;
  return real<ssize_t(int, void*, std::size_t, off_t)>(kPread)(descriptor, target, size, offset);
}

int observed_access(const char* name, int mode) {
  tell_observer(name, FileUse::kTest);
  return real<int(const char*, int)>(kAccess)(name, mode);
}

template <int kFlags>
int observed_stat(const char* name, struct stat* status) {
  tell_observer(name, FileUse::kTest);
  return ::fstatat(AT_FDCWD, name, status, kFlags | AT_NO_AUTOMOUNT);
}

// What was built for a glibc before 2.33 calls this form.
template <int kFlags>
int observed_old_stat(int /*version*/, const char* name, struct stat* status) {
  return observed_stat<kFlags>(name, status);
}

template <typename Function>
void* address_of(Function* function) {
  return reinterpret_cast<void*>(function);
}

// On a 64-bit machine, each function is the same as its twin with "64" in the name.
void* observer_for(std::string_view symbol, bool hides_opens) {
  if (symbol.ends_with("64")) symbol.remove_suffix(2);
  if (symbol == "access") return address_of(observed_access);
  if (symbol == "stat") return address_of(observed_stat<0>);
  if (symbol == "lstat") return address_of(observed_stat<AT_SYMLINK_NOFOLLOW>);
  if (symbol == "__xstat") return address_of(observed_old_stat<0>);
  if (symbol == "__lxstat") return address_of(observed_old_stat<AT_SYMLINK_NOFOLLOW>);
  if (symbol == "pread") return address_of(observed_pread);
  if (hides_opens) return nullptr;
  if (symbol == "open") return address_of(observed_open);
  if (symbol == "__open_2" || symbol == "__open64_2") return address_of(observed_fortified_open);
  if (symbol == "openat") return address_of(observed_openat);
  if (symbol == "fopen") return address_of(observed_fopen);
  return symbol == "opendir" ? address_of(observed_opendir) : nullptr;
}

class LoadedLibrary {
 public:
  explicit LoadedLibrary(const dl_phdr_info& info)
      : base_(info.dlpi_addr), segments_(info.dlpi_phdr, info.dlpi_phnum) {}

  bool holds(const void* address) const {
    return segment_at(PT_LOAD, reinterpret_cast<std::uintptr_t>(address)) != nullptr;
  }

  // Returns whether it has changed an entry.
  bool divert_opens(bool hides_opens) const {
    bool has_changed = false;
    const auto* const symbols = table<Elf64_Sym>(DT_SYMTAB);
    const auto* const names = table<char>(DT_STRTAB);
    const auto divert = [&](const Elf64_Rela* first, std::size_t skipped, std::size_t bytes) {
      const Elf64_Sym* last = nullptr;  // The linker sorts the entries by their symbol.
      void* observer = nullptr;
      for (std::size_t at = skipped; first != nullptr && at < bytes / sizeof *first; ++at) {
        const Elf64_Sym* symbol = &symbols[ELF64_R_SYM(first[at].r_info)];
        if (std::exchange(last, symbol) != symbol) {
          const bool is_import = symbol->st_shndx == SHN_UNDEF && symbol->st_name != 0;
          observer = is_import ? observer_for(names + symbol->st_name, hides_opens) : nullptr;
        }
        if (observer != nullptr && first[at].r_addend == 0) {
          has_changed |= set_entry(base_ + first[at].r_offset, observer);
        }
      }
    };
    if (symbols == nullptr || names == nullptr) return false;
    divert(table<Elf64_Rela>(DT_JMPREL), 0, value(DT_PLTRELSZ));
    divert(table<Elf64_Rela>(DT_RELA), value(DT_RELACOUNT), value(DT_RELASZ));
    return has_changed;
  }

 private:
  const Elf64_Phdr* segment_at(Elf64_Word type, std::uintptr_t address) const {
    const auto found = std::ranges::find_if(segments_, [&](const Elf64_Phdr& segment) {
      return segment.p_type == type && address - (base_ + segment.p_vaddr) < segment.p_memsz;
    });
    return found != segments_.end() ? &*found : nullptr;
  }

  std::uintptr_t value(Elf64_Sxword tag) const {
    const auto dynamic = std::ranges::find(segments_, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
    if (dynamic == segments_.end()) return 0;
    const auto* entry = reinterpret_cast<const Elf64_Dyn*>(base_ + dynamic->p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
  }

  // The dynamic linker has added the base to most of these addresses, but not to all.
  template <typename T>
  const T* table(Elf64_Sxword tag) const {
    const std::uintptr_t address = value(tag);
    if (address == 0) return nullptr;
    return reinterpret_cast<const T*>(segment_at(PT_LOAD, address) ? address : base_ + address);
  }

  // The linker makes the whole pages of a part of the table read-only, and so they are left.
  bool set_entry(std::uintptr_t address, void* function) const {
    const Elf64_Phdr* loaded = segment_at(PT_LOAD, address);
    if (loaded == nullptr || (loaded->p_flags & PF_W) == 0) return false;
    const std::atomic_ref<void*> entry(*reinterpret_cast<void**>(address));
    if (entry.load() == function) return false;
    const std::uintptr_t page = address / page_size() * page_size();
    const Elf64_Phdr* fixed = segment_at(PT_GNU_RELRO, address);
    const bool is_read_only =
        fixed != nullptr && page + page_size() <= base_ + fixed->p_vaddr + fixed->p_memsz;
    void* const start = reinterpret_cast<void*>(page);
    if (is_read_only && ::mprotect(start, page_size(), PROT_READ | PROT_WRITE) != 0) return false;
    entry.store(function);
    if (is_read_only) ::mprotect(start, page_size(), PROT_READ);
    return true;
  }

  std::uintptr_t base_;
  std::span<const Elf64_Phdr> segments_;
};

unsigned long long libraries_loaded() {
  unsigned long long count = 0;
  ::dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* result) {
        *static_cast<unsigned long long*>(result) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

struct Diversion {
  unsigned long long loaded = 0;
  bool has_changed = false;

  // No library is unloaded during this call. It stops if one has been added since `loaded`.
  static int visit(dl_phdr_info* info, std::size_t /*size*/, void* diversion) {
    Diversion& self = *static_cast<Diversion*>(diversion);
    if (info->dlpi_adds != self.loaded || libraries_seen == self.loaded) return 1;
    const LoadedLibrary library(*info);
    const FileObserver& observer = *file_observer;
    // A library that defines one of the functions, as a sanitizer does, must reach the next.
    const auto defines = [&](const std::atomic<void*>& function) {
      return library.holds(function);
    };
    if (!library.holds(observer.ignored) && std::ranges::none_of(real_functions, defines)) {
      self.has_changed |= library.divert_opens(library.holds(observer.hides_opens));
    }
    return 0;
  }
};

}  // namespace

bool observe_library_opens(const FileObserver& observer) {
  if (libraries_loaded() == libraries_seen) return false;
  for (std::size_t which = 0; which < kReals; ++which) {
    real_functions[which] = ::dlsym(RTLD_DEFAULT, kRealNames[which]);
    if (real_functions[which] == nullptr) return false;
  }
  file_observer = &observer;
  Diversion diversion;
  while ((diversion.loaded = libraries_loaded()) != libraries_seen) {
    // Another thread may be loading a library, whose table the linker is still filling. dlopen()
    // waits for that.
    if (void* const program = ::dlopen(nullptr, RTLD_LAZY)) ::dlclose(program);
    if (::dl_iterate_phdr(Diversion::visit, &diversion) == 0) libraries_seen = diversion.loaded;
  }
  return diversion.has_changed;
}

std::string name_of_descriptor(int descriptor) {
  const std::string number = std::to_string(descriptor);
  const std::string name = target_of_link("/proc/self/fd/" + number);
  return name.ends_with(" (deleted)") ? "/dev/fd/" + number : name;
}

std::string target_of_link(const std::string& name) {
  std::array<char, PATH_MAX> target{};
  const ssize_t size = ::readlink(name.c_str(), target.data(), target.size());
  return {target.data(), size > 0 ? static_cast<std::size_t>(size) : 0};
}

}  // namespace ringloader::ipc
