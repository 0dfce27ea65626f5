// Settings of the calling process and thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <thread>

namespace ringloader::ipc {

/// Makes the C heap keep freed blocks, so that each sample does not fault its memory in again.
/// An allocator or tunables that the user chose are left alone.
void reuse_heap();
/// Returns the C heap's free blocks to the OS.
void trim_heap();

/// A number that changes with each call of rand(). Only glibc shows that.
std::uint64_t rand_position();

/// Seeds rand() for a while. With glibc it then goes on as before, and elsewhere from a new seed.
class RandScope {
 public:
  explicit RandScope(unsigned seed);
  RandScope(const RandScope&) = delete;
  ~RandScope();

 private:
  std::uintptr_t saved_;
};

/// How many cores this process may run on.
std::size_t usable_cores();

/// Has the OS back private memory that is about to be written whole, which costs far less than a
/// fault for each page.
void prefault(std::span<std::byte> memory);

/// Starts a named thread that receives no signal, so that signals reach the user's threads.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace ringloader::ipc
