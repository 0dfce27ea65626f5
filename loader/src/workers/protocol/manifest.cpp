#include "ringloader/workers/protocol/manifest.hpp"

namespace ringloader::engine {

Bytes Manifest::write() const {
  ByteWriter writer;
  writer.put_counted<Entry>(storages);
  writer.put_counted<Extent>(kept);
  writer.put_counted<Extent>(released);
  writer.put_counted<std::byte>(body);
  writer.put(handles);
  return std::move(writer.bytes());
}

Manifest Manifest::read(ByteSpan bytes) {
  ByteReader reader(bytes);
  return {reader.get_counted<Entry>(), reader.get_counted<Extent>(), reader.get_counted<Extent>(),
          reader.get_counted<std::byte>(), reader.get<std::uint64_t>()};
}

}  // namespace ringloader::engine
