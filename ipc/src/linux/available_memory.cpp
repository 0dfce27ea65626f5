#include "ringloader/ipc/available_memory.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

namespace ringloader::ipc {
namespace {

// Where one version of cgroups keeps its memory figures.
struct Hierarchy {
  const char* controller;  // As /proc/self/cgroup lists it.
  const char* root;
  const char* limit;
  const char* throttle;   // A file, in version 2.
  const char* inherited;  // A figure of memory.stat, in version 1. It covers groups out of sight.
  const char* usage;
  const char* active_files;
  const char* inactive_files;
};

constexpr Hierarchy kVersion1{":memory:",
                              "/sys/fs/cgroup/memory",
                              "/memory.limit_in_bytes",
                              nullptr,
                              "hierarchical_memory_limit",
                              "/memory.usage_in_bytes",
                              "total_active_file",
                              "total_inactive_file"};
constexpr Hierarchy kVersion2{"0::",   "/sys/fs/cgroup",  "/memory.max", "/memory.high",
                              nullptr, "/memory.current", "active_file", "inactive_file"};

// The number that follows the word `key` in a file, or else the one with which the file begins.
std::optional<std::size_t> number_in(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

std::string own_group(const Hierarchy& hierarchy) {
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::size_t found = line.find(hierarchy.controller);
    if (found != std::string::npos) return line.substr(line.find(':', line.find(':') + 1) + 1);
  }
  return "";
}

// The limit of every enclosing group holds. In a container, the root is the container's own group.
std::size_t left_under_limits(const Hierarchy& hierarchy) {
  constexpr std::size_t kNoLimit = std::numeric_limits<std::size_t>::max();
  std::size_t left = kNoLimit;
  for (std::string group = own_group(hierarchy);; group.resize(group.rfind('/'))) {
    const std::string folder = hierarchy.root + group;
    const std::string stat = folder + "/memory.stat";
    const auto second = hierarchy.throttle != nullptr ? number_in(folder + hierarchy.throttle)
                                                      : number_in(stat, hierarchy.inherited);
    const std::size_t limit =
        std::min(number_in(folder + hierarchy.limit).value_or(kNoLimit), second.value_or(kNoLimit));
    if (limit != kNoLimit) {
      const std::size_t files = number_in(stat, hierarchy.active_files).value_or(0) +
                                number_in(stat, hierarchy.inactive_files).value_or(0);
      const std::size_t usage = number_in(folder + hierarchy.usage).value_or(0);
      const std::size_t taken = usage - std::min(usage, files);
      left = std::min(left, limit - std::min(limit, taken));
    }
    if (!group.starts_with('/')) return left;
  }
}

}  // namespace

std::size_t available_memory() {
  const auto kibibytes = number_in("/proc/meminfo", "MemAvailable:");
  const std::size_t on_machine =
      kibibytes ? *kibibytes * 1024
                : static_cast<std::size_t>(::sysconf(_SC_AVPHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  return std::min({on_machine, left_under_limits(kVersion1), left_under_limits(kVersion2)});
}

}  // namespace ringloader::ipc
