#include "input_log.hpp"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <mutex>
#include <set>
#include <utility>

#include "file_uses.hpp"
#include "ringloader/cache/checksum.hpp"
#include "ringloader/cache/sources.hpp"
#include "ringloader/ipc/held_inputs.hpp"
#include "ringloader/ipc/per_process.hpp"

namespace ringloader::detail {
namespace {

constexpr std::size_t kLogBytes = std::size_t{1} << 20;
constexpr std::size_t kMostSharedBytes = std::size_t{4} << 20;  // They are read for each batch.

// An entry is its kind and a counted text, and then a file's stamp and target, or the memory's
// checksum.
enum class Input : std::uint8_t { kFile, kMemory, kObstacle };

struct SharedLog {
  std::atomic<std::uint64_t> size;  // It is larger than `bytes` once the log has overflowed.
  std::array<std::byte, kLogBytes - sizeof(std::uint64_t)> bytes;
};

std::span<SharedLog> logs_in(const ipc::Mapping& view) {
  return {reinterpret_cast<SharedLog*>(view.data()), view.size() / sizeof(SharedLog)};
}

std::optional<std::uint64_t> checksum_of_range(const ipc::SharedRange& range) {
  const auto bytes = range.read();
  return bytes ? std::optional(engine::checksum(*bytes)) : std::nullopt;
}

// A link may be turned to another file with the same size and times.
std::uint64_t target_of(const std::string& path) {
  std::error_code missing;
  const std::string target = ipc::name_of(std::filesystem::canonical(path, missing));
  return engine::checksum(std::as_bytes(std::span(target)));
}

struct LogWriter {
  void append(Input kind, const std::string& text, const auto&... details) {
    engine::ByteWriter entry;
    entry.put(kind);
    entry.put_counted<char>(text);
    (entry.put(details), ...);
    const std::scoped_lock lock(mutex);
    if (!is_active || !entries.insert(entry.bytes()).second) return;
    const std::uint64_t end = log->size + entry.bytes().size();
    if (end <= log->bytes.size()) std::ranges::copy(entry.bytes(), &log->bytes[log->size]);
    log->size = end;
  }

  std::optional<ipc::Mapping> view;
  SharedLog* log = nullptr;
  std::vector<ipc::SharedRange> memory;
  std::atomic<bool> is_active{false};
  std::mutex mutex;
  std::set<engine::Bytes> entries;
};

void check_entry(engine::ByteReader& log, const ipc::HeldInputs& held,
                 InputLogs::Verdict& verdict) {
  const auto kind = log.get<Input>();
  const std::vector<char> letters = log.get_counted<char>();
  const std::string text(letters.begin(), letters.end());
  if (kind == Input::kFile) {
    // A write through a mapping need not change the file's times.
    const auto can_write_it = [&](const ipc::SharedRange& range) {
      std::error_code ignored;
      return range.is_writable && std::filesystem::equivalent(range.name, text, ignored);
    };
    const auto stamp = log.get<ipc::FileStamp>();
    const auto target = log.get<std::uint64_t>();
    verdict.has_changed |= ipc::stamp_of(text) != stamp || target_of(text) != target ||
                           std::ranges::any_of(held.memory, can_write_it);
  } else if (kind == Input::kMemory) {
    const auto logged = log.get<std::uint64_t>();
    const auto range = std::ranges::find(held.memory, text, &ipc::SharedRange::id);
    if (range == held.memory.end()) {
      verdict.obstacle = "a worker has shared memory that the loop's process has not mapped";
    } else {
      verdict.has_changed |= checksum_of_range(*range) != logged;
    }
  } else {
    verdict.obstacle = text;
  }
}

}  // namespace

InputLogs::InputLogs(std::size_t workers)
    : segment_(ipc::Segment::create(workers * sizeof(SharedLog))), view_(segment_) {}

InputLogAddress InputLogs::address() const {
  return {ipc::this_process(), segment_.handle().native(), segment_.size()};
}

InputLogs::Verdict InputLogs::check() const {
  const std::optional<ipc::HeldInputs> held = ipc::held_inputs();
  if (!held) return {.obstacle = "this system does not show which files a worker reads"};
  Verdict verdict;
  for (const SharedLog& log : logs_in(view_)) {
    const std::uint64_t size = log.size;
    if (size > log.bytes.size()) return {.obstacle = "a worker opens too many files to check"};
    try {
      for (engine::ByteReader entries({log.bytes.data(), size}); entries.left() > 0;) {
        check_entry(entries, *held, verdict);
      }
    } catch (const engine::CorruptBatch&) {  // An idle worker has cleared its log only just now.
      verdict.has_changed = true;
    }
  }
  return verdict;
}

void input_log::open(const InputLogAddress& address, std::size_t worker) {
  auto& writer = ipc::per_process<LogWriter>();
  if (writer.log != nullptr) return;
  writer.view.emplace(std::apply(ipc::Segment::open, address));
  writer.log = &logs_in(*writer.view)[worker];
  clear();  // A dead worker may have left entries.
}

void input_log::begin() {
  auto& writer = ipc::per_process<LogWriter>();
  if (writer.log == nullptr) return;
  const bool sees_files = observe_file_uses();
  std::optional<ipc::HeldInputs> held = ipc::held_inputs();
  writer.is_active = true;
  const auto give_up = [&](const char* reason) { writer.append(Input::kObstacle, reason); };
  if (!held || !sees_files) return give_up("the files that a worker reads cannot be seen");
  if (held->has_nameless_file) return give_up("a worker holds a file that has no name");
  std::size_t shared_bytes = 0;
  for (const ipc::SharedRange& range : held->memory) shared_bytes += range.size;
  if (shared_bytes > kMostSharedBytes) return give_up("a worker has over 4 MiB of shared memory");
  for (const std::string& name : held->files) note_use(name.c_str(), ipc::FileUse::kRead);
  writer.memory = std::move(held->memory);
}

void input_log::note_file(const char* name, ipc::FileUse use) {
  auto& writer = ipc::per_process<LogWriter>();
  if (!writer.is_active || use == ipc::FileUse::kReplace) return;
  std::error_code ignored;
  const std::string path = ipc::name_of(std::filesystem::absolute(name, ignored));
  if (const auto stamp = ipc::stamp_of(path)) {
    writer.append(Input::kFile, path, *stamp, target_of(path));
    engine::wait_for_end_of_tick(*stamp);
  }
}

void input_log::note_memory() {
  auto& writer = ipc::per_process<LogWriter>();
  for (const ipc::SharedRange& range : writer.memory) {
    if (const auto checksum = checksum_of_range(range)) {
      writer.append(Input::kMemory, range.id, *checksum);
    } else {
      writer.append(Input::kObstacle, "a worker has shared memory that cannot be checked");
    }
  }
}

void input_log::clear() {
  auto& writer = ipc::per_process<LogWriter>();
  const std::scoped_lock lock(writer.mutex);
  writer.is_active = false;
  writer.memory.clear();
  writer.entries.clear();
  if (writer.log != nullptr) writer.log->size = 0;
}

}  // namespace ringloader::detail
