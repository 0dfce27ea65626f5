// A batch that was loaded ahead may be delivered only if a worker would load the same one now. So
// each worker logs the files and the shared memory that it could have read for such batches, and
// the parent compares the log with the present as the next epoch begins. A worker logs before it
// reads, so the parent need not wait: what is not in the log yet will be read after the check.
#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "ringloader/ipc/library_opens.hpp"
#include "ringloader/ipc/process.hpp"
#include "ringloader/ipc/segment.hpp"

namespace ringloader::detail {

/// The process that has the logs, its handle of them, and their size.
using InputLogAddress = std::tuple<ipc::ProcessId, ipc::NativeHandle, std::size_t>;

/// The parent's side, with a log for each worker.
class InputLogs {
 public:
  struct Verdict {
    bool has_changed = false;
    std::optional<std::string> obstacle;  ///< What keeps a change from being noticed.
  };

  explicit InputLogs(std::size_t workers);

  InputLogAddress address() const;
  Verdict check() const;

 private:
  ipc::Segment segment_;
  ipc::Mapping view_;
};

/// The worker's side. A process has one log at most.
namespace input_log {

void open(const InputLogAddress& address, std::size_t worker);
/// Logs the files that are held open, and from now on each that any thread uses.
void begin();
/// Only for `note_use`.
void note_file(const char* name, ipc::FileUse use);
/// Call it before and after each batch, since a flag may be set for a while and then set back.
void note_memory();
void clear();

}  // namespace input_log
}  // namespace ringloader::detail
