#include "ringloader/ipc/doorbell.hpp"
#include "ringloader/ipc/segment.hpp"
#include "support/support.hpp"

using namespace ringloader::ipc;
using namespace ringloader::test;
using Cause = Woken::Cause;

namespace {

// Writes the first message's id into the segment that came with it, rings the second's bell, and
// exits with 3 when its parent hangs up.
const Role kEcho("echo", [](InheritedHandle inherited) {
  const HandleChannel channel(std::move(inherited.handle));
  const Process parent(inherited.parent, channel);
  auto [message, attached] = channel.receive(parent).value();
  Mapping(Segment(std::move(attached), message.size)).data()[0] =
      static_cast<std::byte>(message.id);
  Doorbell(channel.receive(parent).value().attached).ring();
  return channel.receive(parent) ? 1 : 3;
});

}  // namespace

TEST_CASE("a ring of a doorbell is kept for one wait") {
  const Doorbell bell;
  bell.ring();
  bell.ring();
  CHECK(wait_one(bell.waitable(), patiently()).cause == Cause::kReady);
  CHECK(wait_one(bell.waitable(), Clock::now()).cause == Cause::kDeadline);
}

TEST_CASE("a wait does not end before its deadline") {
  const Doorbell bell;
  const Deadline deadline = Clock::now() + 30ms;
  CHECK(wait_one(bell.waitable(), deadline).cause == Cause::kDeadline);
  CHECK(Clock::now() >= deadline);
}

TEST_CASE("a wait covers more than 64 doorbells, and loses no ring") {
  const std::vector<Doorbell> bells(200);
  std::vector<Waitable> set;
  set.reserve(bells.size());
  for (const Doorbell& bell : bells) set.push_back(bell.waitable());
  const auto interruptible = GENERATE(Interruptible::kNo, Interruptible::kYes);

  for (const std::size_t index : {0, 61, 62, 63, 64, 199}) {
    std::thread ringer([&] {
      std::this_thread::sleep_for(20ms);
      bells[index].ring();
    });
    CHECK(wait_any(set, patiently(), interruptible).index == index);
    ringer.join();
  }
  for (const std::size_t index : {3, 100, 150}) bells[index].ring();
  std::size_t sum = 0;
  for (int count = 0; count < 3; ++count) sum += wait_any(set, patiently(), interruptible).index;
  CHECK(sum == 253);
  CHECK(wait_any(set, Clock::now() + 5ms, interruptible).cause == Cause::kDeadline);
}

TEST_CASE("a waiter is notified only after it has prepared to wait") {
  const Doorbell bell;
  WaitFlag waiter;
  waiter.notify(bell);
  CHECK(wait_one(bell.waitable(), Clock::now()).cause == Cause::kDeadline);
  waiter.prepare_wait();
  waiter.notify(bell);
  CHECK(wait_one(bell.waitable(), Clock::now()).cause == Cause::kReady);
}

TEST_CASE("a channel carries handles to a child, which sees it hang up") {
  auto ends = std::optional(HandleChannel::open());
  Child child = kEcho.start(std::exchange(ends->second, {}));
  {
    const Process process(child.id(), ends->first);
    const Segment segment = Segment::create(4096);
    const Doorbell bell;
    ends->first.send(process, {0, 42, segment.size()}, segment.handle());
    ends->first.send(process, {}, bell.handle());
    REQUIRE(wait_one(bell.waitable(), patiently()).cause == Cause::kReady);
    CHECK(Mapping(segment).data()[0] == std::byte{42});
  }
  ends.reset();
  CHECK(child.reap() == 3);
}

TEST_CASE("a killed process ends a wait, and a message to it is dropped") {
  auto [channel, child_end] = HandleChannel::open();
  Child child = kEcho.start(std::exchange(child_end, {}));
  const Process process(child.id(), channel);
  CHECK(wait_one(process.waitable(), Clock::now()).cause == Cause::kDeadline);
  process.kill();
  CHECK(wait_one(process.waitable(), patiently()).cause == Cause::kReady);
  CHECK_NOTHROW(channel.send(process, {}, Doorbell().handle()));
  CHECK(child.reap() != 0);
}
