// A library calls open() through an entry in its global offset table. Those entries are pointed at
// functions here, which tell the observer and then call what the entry would have called.
#include "ringloader/ipc/library_opens.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ringloader/ipc/fork.hpp"

namespace ringloader::ipc {
namespace {

constinit std::atomic<OpenObserver> open_observer{nullptr};
constinit std::atomic<unsigned long long> libraries_seen{0};

enum Opener : std::size_t { kOpen, kFortifiedOpen, kOpenAt, kFopen, kOpeners };
constinit std::array<std::atomic<void*>, kOpeners> real_openers{};

template <typename Function>
Function* real(Opener opener) {
  return reinterpret_cast<Function*>(real_openers[opener].load());
}

void tell_observer(const char* name, FileUse use) {
  const int error = errno;
  if (name != nullptr) open_observer.load()(name, use);
  errno = error;
}

void tell_of_open(const char* name, int flags) {
  if ((flags & O_DIRECTORY) != 0) return;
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
  tell_of_open(name, flags);
  return real<int(const char*, int)>(kFortifiedOpen)(name, flags);
}

int observed_openat(int folder, const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = takes_mode(flags) ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if (folder == AT_FDCWD || (name != nullptr && name[0] == '/')) tell_of_open(name, flags);
  return real<int(int, const char*, int, ...)>(kOpenAt)(folder, name, flags, mode);
}

std::FILE* observed_fopen(const char* name, const char* mode) {
  const FileUse use = std::strchr(mode, '+') != nullptr ? FileUse::kUpdate : FileUse::kRead;
  tell_observer(name, mode[0] == 'r' ? use : FileUse::kReplace);
  return real<std::FILE*(const char*, const char*)>(kFopen)(name, mode);
}

// On a 64-bit machine, each function is the same as its twin with "64" in the name.
void* observer_for(std::string_view symbol) {
  if (symbol == "open" || symbol == "open64") return reinterpret_cast<void*>(&observed_open);
  if (symbol == "fopen" || symbol == "fopen64") return reinterpret_cast<void*>(&observed_fopen);
  if (symbol == "openat" || symbol == "openat64") return reinterpret_cast<void*>(&observed_openat);
  const bool is_fortified = symbol == "__open_2" || symbol == "__open64_2";
  return is_fortified ? reinterpret_cast<void*>(&observed_fortified_open) : nullptr;
}

class LoadedLibrary {
 public:
  explicit LoadedLibrary(const dl_phdr_info& info)
      : base_(info.dlpi_addr), segments_(info.dlpi_phdr, info.dlpi_phnum) {}

  bool holds(const void* address) const {
    return segment_at(PT_LOAD, reinterpret_cast<std::uintptr_t>(address)) != nullptr;
  }

  void divert_opens() const {
    const auto* const symbols = table<Elf64_Sym>(DT_SYMTAB);
    const auto* const names = table<char>(DT_STRTAB);
    const auto divert = [&](const Elf64_Rela* first, std::size_t skipped, std::size_t bytes) {
      for (std::size_t at = skipped; first != nullptr && at < bytes / sizeof *first; ++at) {
        const Elf64_Sym& symbol = symbols[ELF64_R_SYM(first[at].r_info)];
        if (symbol.st_shndx != SHN_UNDEF || symbol.st_name == 0 || first[at].r_addend != 0)
          continue;
        if (void* observer = observer_for(names + symbol.st_name)) {
          set_entry(base_ + first[at].r_offset, observer);
        }
      }
    };
    if (symbols == nullptr || names == nullptr) return;
    divert(table<Elf64_Rela>(DT_JMPREL), 0, value(DT_PLTRELSZ));
    divert(table<Elf64_Rela>(DT_RELA), value(DT_RELACOUNT), value(DT_RELASZ));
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
  void set_entry(std::uintptr_t address, void* function) const {
    const Elf64_Phdr* loaded = segment_at(PT_LOAD, address);
    if (loaded == nullptr || (loaded->p_flags & PF_W) == 0) return;
    const std::atomic_ref<void*> entry(*reinterpret_cast<void**>(address));
    if (entry.load() == function) return;
    const std::uintptr_t page = address / page_size() * page_size();
    const Elf64_Phdr* fixed = segment_at(PT_GNU_RELRO, address);
    const bool is_read_only =
        fixed != nullptr && page + page_size() <= base_ + fixed->p_vaddr + fixed->p_memsz;
    void* const start = reinterpret_cast<void*>(page);
    if (is_read_only && ::mprotect(start, page_size(), PROT_READ | PROT_WRITE) != 0) return;
    entry.store(function);
    if (is_read_only) ::mprotect(start, page_size(), PROT_READ);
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

// Another thread may be in the middle of loading a library, whose table the linker is still
// filling. dlopen() waits for that, and holds the library until the change is made.
void divert_opens_of_all(const void* except) {
  using Found = std::vector<std::pair<std::string, LoadedLibrary>>;
  Found found;
  ::dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* all) {
        static_cast<Found*>(all)->emplace_back(info->dlpi_name, LoadedLibrary(*info));
        return 0;
      },
      &found);
  for (const auto& [name, library] : found) {
    void* const held = ::dlopen(name.empty() ? nullptr : name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (held == nullptr) continue;
    // A library that defines one of the functions, as a sanitizer does, must reach the next.
    const auto defines = [&](const std::atomic<void*>& opener) { return library.holds(opener); };
    if (!library.holds(except) && std::ranges::none_of(real_openers, defines)) {
      library.divert_opens();
    }
    ::dlclose(held);
  }
}

}  // namespace

bool observe_library_opens(OpenObserver observer, const void* except) {
  const unsigned long long loaded = libraries_loaded();
  if (loaded == libraries_seen) return false;
  constexpr std::array<const char*, kOpeners> kNames{"open64", "__open64_2", "openat64", "fopen64"};
  for (std::size_t opener = 0; opener < kOpeners; ++opener) {
    real_openers[opener] = ::dlsym(RTLD_DEFAULT, kNames[opener]);
    if (real_openers[opener] == nullptr) return false;
  }
  open_observer = observer;
  divert_opens_of_all(except);
  libraries_seen = loaded;
  return true;
}

}  // namespace ringloader::ipc
