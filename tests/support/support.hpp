// What the C++ tests share. linux.cpp and windows.cpp hold the parts that differ.
#pragma once

#ifdef RINGLOADER_AMALGAMATED
#include <catch_amalgamated.hpp>
#else
#include <catch2/catch_session.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#endif

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "ringloader/ipc/process.hpp"
#include "ringloader/loader.hpp"

namespace ringloader::test {

using Catch::Matchers::ContainsSubstring;
using namespace std::chrono_literals;

/// Generous: it is there to end a hang, not to time anything.
inline constexpr auto kPatience = 60s;

inline ipc::Deadline patiently() {
  return ipc::Clock::now() + kPatience;
}

inline bool eventually(const std::function<bool()>& condition) {
  for (const auto deadline = patiently(); !condition(); std::this_thread::sleep_for(200us)) {
    if (ipc::Clock::now() > deadline) return false;
  }
  return true;
}

/// Neither ThreadSanitizer nor qemu supports threads in the child of a threaded process.
inline std::vector<StartMethod> start_methods() {
#if !defined(__SANITIZE_THREAD__) && !defined(RINGLOADER_UNDER_QEMU)
  if (ipc::Child::can_fork()) return {StartMethod::kFork, StartMethod::kSpawn};
#endif
  return {StartMethod::kSpawn};
}

/// Registers a function that a child runs in place of the tests. It returns the exit code.
class Role {
 public:
  Role(std::string name, std::function<int(ipc::InheritedHandle)> body);
  /// Runs this executable again in that role.
  ipc::Child start(const ipc::Handle& inherited) const;

 private:
  std::string name_;
};

/// An empty value removes the variable.
void set_environment(const std::string& name, const std::string& value);
/// SIGKILL, or TerminateProcess.
void kill_process(ipc::ProcessId id);
/// As a wild pointer would.
[[noreturn]] void crash();
bool is_running(ipc::ProcessId id);
std::size_t open_handles();

}  // namespace ringloader::test
