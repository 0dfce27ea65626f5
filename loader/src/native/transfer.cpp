#include "ringloader/transfer.hpp"

#include "ringloader/workers/child/slot.hpp"

namespace ringloader {

Buffer Writer::claim(std::size_t size) {
  return Buffer(slot_ != nullptr ? slot_->claim(size) : engine::Storage::on_heap(size));
}

namespace detail {

void Leaf<std::string>::write(Writer& writer, const std::string& text) {
  writer.encoder().blob(engine::Tag::kText, std::as_bytes(std::span(text)));
}

std::string Leaf<std::string>::read(engine::Decoder& decoder) {
  decoder.expect(engine::Tag::kText);
  const engine::ByteSpan text = decoder.blob();
  return {reinterpret_cast<const char*>(text.data()), text.size()};
}

void Leaf<Buffer>::write(Writer& writer, const Buffer& buffer) {
  writer.encoder().tensor({}, {buffer.data(), 1, {static_cast<std::int64_t>(buffer.size())}, {1}},
                          {buffer.data(), {buffer.data(), buffer.size()}});
}

Buffer Leaf<Buffer>::read(engine::Decoder& decoder) {
  decoder.expect(engine::Tag::kTensor);
  return Buffer(decoder.storage(decoder.layout()));
}

}  // namespace detail
}  // namespace ringloader
