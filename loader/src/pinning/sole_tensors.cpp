#include "ringloader/pinning/sole_tensors.hpp"

#include "ringloader/batch/decoder.hpp"

namespace ringloader::engine {
namespace {

class TensorCensus {
 public:
  explicit TensorCensus(const Payload& payload)
      : decoder_(payload), sole_(payload.storages.size()), seen_(payload.storages.size()) {}

  std::vector<bool> run() {
    if (!value(0)) sole_.assign(sole_.size(), false);
    return std::move(sole_);
  }

 private:
  // The part of `storages_` that one value covers.
  struct Span {
    std::size_t first;
    std::size_t end;
  };

  // False at a value that cannot be looked into.
  bool value(std::size_t depth) {
    if (depth > kMaxDepth) return false;
    const Tag tag = decoder_.tag();
    if (tag != Tag::kNamed) return contents(tag, depth);
    const std::size_t number = named_.size();
    named_.push_back({storages_.size(), storages_.size()});
    const bool known = contents(decoder_.tag(), depth);
    named_[number].end = storages_.size();
    return known;
  }

  bool contents(Tag tag, std::size_t depth) {
    if (tag == Tag::kList || tag == Tag::kTuple || tag == Tag::kDict) {
      for (std::size_t left = decoder_.length(); left > 0; --left) {
        if ((tag == Tag::kDict && !key(depth + 1)) || !value(depth + 1)) return false;
      }
    } else if (tag == Tag::kTensor || tag == Tag::kArray) {
      count(decoder_.layout(), tag == Tag::kTensor);
    } else if (tag == Tag::kAgain) {
      exclude(named_[decoder_.reference(named_.size())]);
    } else if (tag == Tag::kInt || tag == Tag::kFloat) {
      decoder_.integer();
    } else if (tag == Tag::kText || tag == Tag::kBytes) {
      decoder_.blob();
    } else if (tag == Tag::kIndices) {
      decoder_.indices();
    } else {
      return tag == Tag::kNone || tag == Tag::kFalse || tag == Tag::kTrue;
    }
    return true;
  }

  bool key(std::size_t depth) {
    const std::size_t first = storages_.size();
    const bool known = value(depth);
    exclude({first, storages_.size()});
    return known;
  }

  // A flag, such as the need of a gradient, would show in torch's copy.
  void count(const Layout& layout, bool is_tensor) {
    const std::size_t index = layout.header.storage;
    const std::size_t size = decoder_.storage(layout).size;
    sole_[index] = is_tensor && !seen_[index] && layout.header.element.flags == 0 &&
                   layout.view.dense_size() == size && layout.view.reach() == size;
    seen_[index] = true;
    storages_.push_back(index);
  }

  void exclude(Span span) {
    for (std::size_t at = span.first; at < span.end; ++at) sole_[storages_[at]] = false;
  }

  Decoder decoder_;
  std::vector<bool> sole_;
  std::vector<bool> seen_;
  std::vector<std::size_t> storages_;  // That of each tensor and array so far.
  std::vector<Span> named_;
};

}  // namespace

std::vector<bool> find_sole_tensors(const Payload& payload) {
  return TensorCensus(payload).run();
}

}  // namespace ringloader::engine
