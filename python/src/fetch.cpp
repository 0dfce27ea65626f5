#include "fetch.hpp"

#include "arrays.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

// Below this, the samples of a batch stay in the cache together, and moving one costs more.
constexpr std::size_t kLeastMoved = std::size_t{64} << 10;

// A packed tensor that needs no gradient, or a packed array that owns its memory.
struct Row {
  engine::Layout layout;
  bool is_tensor;
  std::uint32_t stacked_dtype;

  static std::optional<Row> of(PyObject* value) {
    const TorchApi& torch = TorchApi::get();
    Row row{};
    if (const auto plain = torch.plain(value); plain && !plain->requires_grad) {
      row = {{{.element = {plain->dtype}}, torch.view(value, *plain)}, true, plain->dtype};
    } else if (const auto array = plain_array(value); array && array->owndata()) {
      const int number = array->dtype().num();
      const auto stacked = torch.dtype_like(py::dtype(number));
      if (!stacked) return std::nullopt;
      row = {{{.element = {static_cast<std::uint32_t>(number)}}, view_of(*array)}, false, *stacked};
    }
    const engine::View& view = row.layout.view;
    return view.data != nullptr && view.is_row_major() ? std::optional(row) : std::nullopt;
  }

  std::size_t size() const { return layout.view.dense_size(); }

  bool is_like(const Row& other) const {
    return is_tensor == other.is_tensor &&
           layout.header.element.dtype == other.layout.header.element.dtype &&
           layout.view.shape == other.layout.view.shape &&
           layout.view.strides == other.layout.view.strides;
  }

  py::object view_of_copy(const engine::Storage& copy) const {
    engine::Layout moved = layout;
    moved.view.data = copy.data;
    if (py::object storage; is_tensor) return TorchApi::get().make_tensor(moved, copy, storage);
    return py::array(py::dtype(static_cast<int>(moved.header.element.dtype)), moved.view.shape,
                     moved.view.strides, copy.data, keeper_of(copy));
  }
};

bool has_weak_references(PyObject* value) {
  static constinit PyObject* count = nullptr;  // The GIL guards it.
  if (count == nullptr) {
    count = py::getattr(py::module_::import("weakref"), "getweakrefcount").release().ptr();
  }
  return checked(PyObject_CallOneArg(count, value)).cast<bool>();
}

bool is_sequence(PyObject* sample) {
  return PyTuple_CheckExact(sample) || PyList_CheckExact(sample);
}

// One large field of the samples. Its values go to the rows of a block, until one cannot.
class MovedField {
 public:
  // A null key stands for the sample itself.
  MovedField(py::object key, Row model, std::size_t rows)
      : key_(std::move(key)), model_(std::move(model)), rows_(rows) {}

  // Copies the field of the latest sample to its row, and leaves None in its place.
  void move(const py::list& samples, const BatchMemory& memory) {
    if (samples.size() != moved_ + 1 || moved_ == rows_) return;
    PyObject* sample = PyList_GET_ITEM(samples.ptr(), moved_);
    PyObject* value = get(sample);
    if (value == nullptr || Py_REFCNT(sample) != 1 || Py_REFCNT(value) != 1) return;
    const auto row = Row::of(value);
    if (!row || !row->is_like(model_)) return;
    if (row->is_tensor && !TorchApi::get().is_sole_owner(value)) return;
    const engine::View& view = row->layout.view;
    if (has_weak_references(value) || !memory.stacks_packed(view)) return;

    if (moved_ == 0) block_ = memory.allocate(model_.stacked_dtype, rows_, view);
    engine::copy_row(row_at(moved_), view.data, model_.size(), rows_ * model_.size());
    set(samples, moved_++, py::none());
  }

  // Puts views of the rows in those places. Made any earlier, they would settle in the heap beside
  // the block that a sample has just freed, and the next sample would get another, uncached one.
  void finish(const py::list& samples, BatchMemory& memory) {
    if (moved_ == 0) return;
    const std::shared_ptr<void> owner = own(block_.tensor);
    for (std::size_t index = 0; index < moved_; ++index) {
      set(samples, index, model_.view_of_copy({row_at(index), model_.size(), owner}));
    }
    if (moved_ == rows_) memory.note_filled(std::move(block_));
  }

 private:
  std::byte* row_at(std::size_t index) const { return block_.data + (index * model_.size()); }

  PyObject* get(PyObject* sample) const {
    if (!key_) return sample;
    if (PyDict_CheckExact(sample)) return PyDict_GetItem(sample, key_.ptr());
    const auto at = small_int(key_.ptr());
    const bool has_it =
        is_sequence(sample) && at && *at >= 0 && *at < PySequence_Fast_GET_SIZE(sample);
    return has_it ? PySequence_Fast_GET_ITEM(sample, *at) : nullptr;
  }

  // Even a tuple may be changed by the holder of its only reference.
  void set(const py::list& samples, std::size_t index, py::object value) const {
    PyObject* sample = PyList_GET_ITEM(samples.ptr(), index);
    if (!key_) {
      samples[index] = value;
    } else if (!PyTuple_CheckExact(sample)) {
      py::handle{sample}[key_] = value;
    } else if (PyTuple_SetItem(sample, key_.cast<Py_ssize_t>(), value.release().ptr()) != 0) {
      throw py::error_already_set();
    }
  }

  py::object key_;
  Row model_;
  std::size_t rows_;
  std::size_t moved_ = 0;
  BatchMemory::Block block_{};
};

std::vector<MovedField> large_fields(PyObject* sample, std::size_t rows) {
  std::vector<MovedField> fields;
  if (Py_REFCNT(sample) != 1) return fields;
  const auto consider = [&](py::handle key, py::handle value) {
    if (Py_REFCNT(value.ptr()) != 1) return;
    if (auto row = Row::of(value.ptr()); row && row->size() >= kLeastMoved) {
      fields.emplace_back(py::reinterpret_borrow<py::object>(key), std::move(*row), rows);
    }
  };
  if (PyDict_CheckExact(sample)) {
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(sample)) consider(key, value);
  } else if (is_sequence(sample)) {
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(sample); ++at) {
      consider(py::int_(at), PySequence_Fast_GET_ITEM(sample, at));
    }
  } else {
    consider({}, sample);
  }
  return fields;
}

bool append_sample(py::list& samples, py::handle dataset, py::handle key, py::handle on_error) {
  try {
    samples.append(checked(PyObject_GetItem(dataset.ptr(), key.ptr())));
    return true;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    if (!on_error(key, error.value()).cast<bool>()) throw;
    return false;
  }
}

}  // namespace

py::object fetch(BatchMemory& memory, py::handle dataset, const py::iterable& keys,
                 py::handle will_stack, py::handle on_error) {
  memory.forget_filled();
  py::list samples;
  std::vector<MovedField> fields;
  engine::WorkerLoop* worker = memory.worker();
  engine::StageTimer* timer = memory.timer();
  std::uint32_t place = 0;
  for (const py::handle key : keys) {
    if (worker != nullptr && worker->cancelled()) return py::none();
    const bool loaded = append_sample(samples, dataset, key, on_error);
    if (timer != nullptr) timer->end_sample(place++);
    if (!loaded) continue;
    if (samples.size() == 1) {
      fields = large_fields(PyList_GET_ITEM(samples.ptr(), 0), py::len_hint(keys));
      if (!fields.empty() && !will_stack().cast<bool>()) fields.clear();
    }
    for (MovedField& field : fields) field.move(samples, memory);
  }
  for (MovedField& field : fields) field.finish(samples, memory);
  return samples;
}

py::list reserve_rows(BatchMemory& memory, py::handle like, std::size_t count) {
  const auto model = Row::of(like.ptr());
  if (!model) throw py::value_error("rows can be reserved only for a plain, packed tensor");
  BatchMemory::Block block = memory.allocate(model->stacked_dtype, count, model->layout.view);
  const std::shared_ptr<void> owner = own(block.tensor);
  py::list rows;
  for (std::size_t index = 0; index < count; ++index) {
    rows.append(model->view_of_copy({block.data + (index * model->size()), model->size(), owner}));
  }
  memory.note_filled(std::move(block));
  return rows;
}

}  // namespace ringloader::python
