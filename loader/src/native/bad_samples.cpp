#include "bad_samples.hpp"

#include <algorithm>

namespace ringloader::detail {

// The list is one more value, which the loop never reads. Its size comes last, to be found by.
void append_failures(Writer& batch, const Failures& failures) {
  engine::ByteWriter list;
  for (const SampleLog::Failure& failure : failures) {
    list.put<std::uint64_t>(failure.index);
    list.put_counted<char>(failure.message);
  }
  list.put<std::uint64_t>(list.bytes().size());
  batch.encoder().blob(engine::Tag::kBytes, list.bytes());
}

Failures failures_in(const engine::Payload& batch) {
  const engine::ByteSpan body = batch.body;
  const std::size_t end = body.size() - std::min(body.size(), sizeof(std::uint64_t));
  const auto size = engine::ByteReader(body.subspan(end)).get<std::uint64_t>();
  if (size > end) throw engine::CorruptBatch("its list of bad samples is too long");
  Failures failures;
  for (engine::ByteReader list(body.subspan(end - size, size)); list.left() > 0;) {
    const auto index = list.get<std::uint64_t>();
    const std::vector<char> message = list.get_counted<char>();
    failures.push_back({index, {message.begin(), message.end()}});
  }
  return failures;
}

void BadSampleBudget::admit(const Failures& failures) {
  for (const auto& [index, message, error] : failures) {
    if (counted_.contains(index)) continue;
    const std::string most = std::to_string(options_.max_bad_samples);
    if (counted_.size() >= options_.max_bad_samples) {
      if (error) std::rethrow_exception(error);
      throw SourceError((message + " This epoch has already left out max_bad_samples=")
                            .append(most + " samples."));
    }
    counted_.insert(index);
    left_out_.push_back({std::to_string(index), message.substr(0, message.find('\n'))});
    const auto& [key, summary] = left_out_.back();
    options_.warn(("The sample at index " + key + " is left out of its batch (bad sample " +
                   std::to_string(counted_.size()) + " of at most ")
                      .append(most + " in this epoch). It threw: ")
                      .append(summary));
  }
}

}  // namespace ringloader::detail
