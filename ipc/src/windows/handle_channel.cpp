// An anonymous pipe. The parent copies a handle into the child, and writes the copy's value.
#include "ringloader/ipc/handle_channel.hpp"

#include "ringloader/ipc/process.hpp"
#include "win32.hpp"

namespace ringloader::ipc {
namespace {

// Room for so many messages that a suspended worker does not hold up its parent.
constexpr DWORD kPipeBytes = 1 << 16;

struct Packet {
  Message message;
  HANDLE attached = nullptr;
};

}  // namespace

std::pair<HandleChannel, Handle> HandleChannel::open() {
  HANDLE reading = nullptr;
  HANDLE writing = nullptr;
  if (::CreatePipe(&reading, &writing, nullptr, kPipeBytes) == 0) {
    throw_os_error("create a worker's pipe");
  }
  return {HandleChannel(own(writing)), own(reading)};
}

HandleChannel::HandleChannel(Handle end) : end_(std::move(end)) {}

HandleChannel::~HandleChannel() = default;

void HandleChannel::send(const Process& receiver, const Message& message,
                         const Handle& attached) const {
  Packet packet{message};
  if (attached) {
    packet.attached =
        duplicate(::GetCurrentProcess(), raw(attached), raw(receiver.waitable().native));
    if (packet.attached == nullptr) {
      if (::GetLastError() == ERROR_ACCESS_DENIED) return;  // The receiver is ending.
      throw_os_error("send a handle to a worker");
    }
  }
  DWORD written = 0;
  if (::WriteFile(raw(end_), &packet, sizeof packet, &written, nullptr) != 0) return;
  if (::GetLastError() != ERROR_NO_DATA && ::GetLastError() != ERROR_BROKEN_PIPE) {
    throw_os_error("write to a worker's pipe");
  }
}

// No other process has the writing end, so the sender's death breaks the pipe.
std::optional<HandleChannel::Received> HandleChannel::receive(const Process& /*sender*/) const {
  Packet packet;
  auto* bytes = reinterpret_cast<char*>(&packet);
  for (DWORD done = 0, got = 0; done < sizeof packet; done += got) {
    if (::ReadFile(raw(end_), bytes + done, DWORD{sizeof packet} - done, &got, nullptr) == 0) {
      return std::nullopt;
    }
  }
  return Received{packet.message, own(packet.attached)};
}

}  // namespace ringloader::ipc
