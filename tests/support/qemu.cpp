// The kernel cannot run a program for another processor, so under qemu the linker sends each
// posix_spawn() here, and the spawned worker gets an emulator of its own.
#include <spawn.h>

#include <filesystem>
#include <string>
#include <vector>

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): the linker's name.
extern "C" int __wrap_posix_spawn(pid_t* id, const char* path,
                                  const posix_spawn_file_actions_t* actions,
                                  const posix_spawnattr_t* attributes, char* const* arguments,
                                  char* const* environment) {
  std::string emulator = "qemu-aarch64";
  std::string program = std::filesystem::read_symlink(path);
  std::vector<char*> command{emulator.data(), program.data()};
  do {
    command.push_back(*++arguments);
  } while (*arguments != nullptr);
  return ::posix_spawnp(id, emulator.c_str(), actions, attributes, command.data(), environment);
}
