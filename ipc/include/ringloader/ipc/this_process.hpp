// Settings of the calling process and thread.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <thread>

namespace ringloader::ipc {

/// Makes the C heap keep freed blocks, so that each sample does not fault its memory in again.
/// An allocator or tunables that the user chose are left alone.
void reuse_heap();
/// Returns the C heap's free blocks to the OS.
void trim_heap();

/// Has the OS back private memory that is about to be written whole, which costs far less than a
/// fault for each page.
void prefault(std::span<std::byte> memory);

/// Keeps Ctrl-C from this thread, and so from a child that it starts, or lets it through again.
/// Returns whether it was held before.
bool hold_interrupts(bool hold);

/// Makes Ctrl-C do nothing in this process, while programs that it runs still answer it, and has a
/// request to terminate end it, whatever handler it has inherited.
void take_worker_signals();

/// Starts a named thread that receives no signal, so that signals reach the user's threads.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace ringloader::ipc
