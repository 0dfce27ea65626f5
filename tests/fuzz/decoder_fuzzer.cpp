// Plays a worker that has scribbled on its slot: the input is the manifest, and with it the body.
// It also plays a cache whose samples are nonsense.
#include <cstdlib>

#include "ringloader/batch/regions.hpp"
#include "ringloader/workers/parent/unpack.hpp"
#include "ringloader/workers/protocol/manifest.hpp"
#include "support/read_all.hpp"

using namespace ringloader::engine;

namespace {

void read_parcel(const Payload& payload, Mode mode = Mode::kBatch) {
  Decoder decoder(payload, mode);
  [[maybe_unused]] const volatile unsigned sum = ringloader::test::read_all(decoder);
}

void as_manifest(ByteSpan input) {
  static auto* const pool = new SlotPool;
  Kept kept;
  SlotLeases leases;
  leases.push_back(pool->take(8 * kLeastLeased));
  const Extent slot = leases[0].extent();
  if (input.size() > slot.size) return;
  std::memcpy(leases[0].data(), input.data(), input.size());
  Payload payload = unpack(leases, {slot.chunk, slot.offset, input.size()}, kept);
  for (Storage& storage : payload.storages) {
    if (storage.lease != nullptr && storage.lease->extent().end() > slot.end()) std::abort();
    storage = Storage::copy_of({storage.data, storage.size});  // Where the sanitizer sees its end.
  }
  read_parcel(payload);
}

// The same body, over storages that are sound, so that the fuzzer gets past the manifest at once.
void as_body(ByteSpan input, Mode mode) {
  std::vector<Bytes> memory{Bytes(), Bytes(1), Bytes(64), Bytes(1000)};
  Payload payload{Bytes(input.begin(), input.end()), {}};
  for (Bytes& bytes : memory) payload.storages.push_back({bytes.data(), bytes.size(), nullptr});
  read_parcel(mode == Mode::kSample ? rebuild_regions(payload) : payload, mode);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const ByteSpan input = std::as_bytes(std::span(data, size)).subspan(1);
  try {
    if (data[0] % 3 == 0) {
      as_manifest(input);
    } else {
      as_body(input, data[0] % 3 == 1 ? Mode::kBatch : Mode::kSample);
    }
  } catch (const CorruptBatch&) {
    return 0;  // The right answer to nonsense.
  }
  return 0;
}
