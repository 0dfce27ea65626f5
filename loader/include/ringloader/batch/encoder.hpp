#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ringloader/batch/bytes.hpp"
#include "ringloader/batch/format.hpp"
#include "ringloader/batch/view.hpp"

namespace ringloader::engine {

/// An encoded batch whose storages still lie where the batch has them.
struct Draft {
  struct Source {
    View view;
    bool is_tensor;
  };

  Bytes body;
  std::vector<Source> storages;
};

/// The storage under a tensor. Tensors with one `identity` arrive on one storage.
struct Backing {
  const void* identity;
  ByteSpan bytes;
};

/// Writes the format of format.hpp. It copies no element, so the batch must outlive the draft.
class Encoder {
 public:
  explicit Encoder(Mode mode = Mode::kBatch) : mode_(mode) {}

  void tag(Tag tag) { body_.put(tag); }
  void integer(std::int64_t value);
  void real(double value);
  /// kText, kBytes or kOpaque.
  void blob(Tag tag, ByteSpan bytes);
  void indices(std::span<const std::int64_t> values);
  /// kList, kTuple, kDict, kHandle or kAgain.
  void counted(Tag tag, std::size_t count);
  void tensor(Element element, View view, Backing backing);
  /// In a batch, an array gets a packed storage of its own, column-major if it is so now.
  void array(Element element, const View& view);
  /// The packed array that ends a sample's kImage.
  void pixels(Element element, const View& view);

  Draft finish();

 private:
  struct Pending {
    std::size_t position;  // Of its header in the body.
    Element element;
    View view;
    Backing backing;
  };

  void place_later(Tag tag, Element element, View view, Backing backing);
  Draft finish_sample();
  void place_sharers(std::span<const Pending> sharers);
  void place(const Pending& tensor, std::size_t storage, std::size_t offset, const Dims& strides);

  Mode mode_;
  ByteWriter body_;
  std::vector<Pending> tensors_;
  std::vector<Draft::Source> storages_;
  std::vector<std::uint64_t> pixel_storages_;
};

}  // namespace ringloader::engine
