#include "file_uses.hpp"

#include <atomic>
#include <utility>

#include "input_log.hpp"
#include "ringloader/cache/sources.hpp"

namespace ringloader::detail {
namespace {

constinit thread_local bool counts_as_source = true;
constinit thread_local bool is_noting = false;  // Taking a file's stamp tests for it too.

void note_read(int descriptor) {
  if (!counts_as_source || std::exchange(is_noting, true)) return;
  engine::SourceWatch::note_read(descriptor);
  is_noting = false;
}

}  // namespace

void note_use(const char* name, ipc::FileUse use) {
  if (std::exchange(is_noting, true)) return;
  input_log::note_file(name, use);
  if (counts_as_source) engine::SourceWatch::note(name, use);
  is_noting = false;
}

bool observe_file_uses() {
  static constexpr ipc::FileObserver kObserver{.by_name = note_use, .by_descriptor = note_read};
  static constinit std::atomic<bool> sees_uses{false};
  if (ipc::observe_library_opens(kObserver)) sees_uses = true;
  return sees_uses;
}

CountsAsSource::CountsAsSource(bool counts) : counted_(std::exchange(counts_as_source, counts)) {}

CountsAsSource::~CountsAsSource() {
  counts_as_source = counted_;
}

}  // namespace ringloader::detail
