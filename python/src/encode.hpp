#pragma once

#include <vector>

#include "python.hpp"
#include "ringloader/batch/encoder.hpp"
#include "ringloader/batch/payload.hpp"

namespace ringloader::python {

/// A tensor that collate.cpp has made. The worker has no use for a Tensor object, so it has none.
/// Python holds it in a capsule, which costs a fraction of a bound class.
struct Stacked {
  static constexpr const char* kName = "ringloader.Stacked";

  engine::Storage memory;
  std::uint32_t dtype;
  engine::View view;
};

/// A descriptor that goes with a batch. It has the `detach()` of multiprocessing's DupFd.
struct Attachment {
  std::uint64_t place;  ///< In the worker: what Slot::attach() returned.
  ipc::Handle handle;   ///< In the parent.
};

/// Whether a storage that the user has shared stays shared, or is copied like any other.
enum class Sharing : bool { kCopy, kKeep };

/// The functions of ringloader._cache.samples. They live as long as the process.
struct SampleCallbacks {
  py::handle dumps;       ///< Pickles a sample, and returns the pickle and its leaves.
  py::handle loads;       ///< The reverse.
  py::handle pack_image;  ///< Returns the description and the pixels of an image, or else None.
};

inline constinit SampleCallbacks sample_callbacks{};

/// A bit of Element::flags, for an array in a sample.
inline constexpr std::uint32_t kReadOnly = 2;

struct Encoded {
  engine::Draft draft;
  std::vector<py::object> sources;  ///< What the draft points into.
};

/// Encodes any picklable value. If some part has no tag, the whole goes through
/// ringloader._transport.pickling once, and only its tensors and arrays are encoded here.
Encoded encode(py::handle value, Sharing sharing);
/// The body for a pickle, followed by the leaves that it refers to.
Encoded encode_pickled(const py::bytes& pickle, const py::list& leaves);

/// Encodes a sample in Mode::kSample. Its pickling goes through `sample_callbacks`.
Encoded encode_sample(py::handle sample);
/// Whether this tensor or array is encoded whole by encode_sample().
bool is_sample_leaf(py::handle value);

/// Whether the format has a tag for this tensor, array or attachment.
bool is_leaf(py::handle value, Sharing sharing);

}  // namespace ringloader::python
