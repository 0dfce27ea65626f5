#include "ringloader/ipc/mapped_regions.hpp"

#include <string>

#include "win32.hpp"
// It needs windows.h first.
#include <psapi.h>

namespace ringloader::ipc {
namespace {

// Windows does not say where in its file a view starts. Views start at multiples of 64 KiB, so one
// that leaves out less than that starts at the beginning.
std::filesystem::path file_viewed_whole(const MappedRegion& view) {
  constexpr std::uintmax_t kGranularity = 1 << 16;
  std::wstring name(32768, L'\0');
  name.resize(::GetMappedFileNameW(::GetCurrentProcess(), reinterpret_cast<void*>(view.begin),
                                   name.data(), static_cast<DWORD>(name.size())));
  if (name.empty()) return {};
  name.insert(0, LR"(\\?\GLOBALROOT)");
  WIN32_FILE_ATTRIBUTE_DATA file{};
  if (::GetFileAttributesExW(name.c_str(), GetFileExInfoStandard, &file) == 0) return {};
  const std::uintmax_t size = (std::uintmax_t{file.nFileSizeHigh} << 32) | file.nFileSizeLow;
  return size < view.end - view.begin + kGranularity ? name : std::wstring();
}

}  // namespace

std::vector<MappedRegion> mapped_regions() {
  std::vector<MappedRegion> regions;
  MEMORY_BASIC_INFORMATION pages{};
  for (std::uintptr_t address = 0;
       ::VirtualQuery(reinterpret_cast<void*>(address), &pages, sizeof(pages)) != 0;
       address += pages.RegionSize) {
    if (pages.State == MEM_FREE || pages.Type != MEM_MAPPED) continue;
    const auto view = reinterpret_cast<std::uintptr_t>(pages.AllocationBase);
    if (regions.empty() || regions.back().begin != view) regions.emplace_back().begin = view;
    MappedRegion& region = regions.back();
    region.end = address + pages.RegionSize;
    region.shared = pages.AllocationProtect != PAGE_WRITECOPY;
    region.writable = pages.AllocationProtect != PAGE_READONLY;
  }
  for (MappedRegion& region : regions) region.file = file_viewed_whole(region);
  return regions;
}

}  // namespace ringloader::ipc
