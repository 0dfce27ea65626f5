#include "collate.hpp"

#include <algorithm>

#include "arrays.hpp"
#include "torch_api.hpp"

namespace ringloader::python {
namespace {

// The same field of every sample.
using Column = std::vector<py::object>;

// Null if it holds a bool that is neither 0 nor 1, as PIL's masks do. Whether torch keeps such a
// byte depends on its version and on the samples' strides.
py::object finish(BatchMemory::Block block, std::size_t size) {
  if (TorchApi::get().dtype(block.dtype).is_bool) {
    std::byte bits{};
    for (const std::byte value : std::span(block.data, size)) bits |= value;
    if (bits > std::byte{1}) return {};
  }
  return std::move(block.tensor);
}

// A tensor of `count` rows like `row`, each written by fill(index, target).
template <typename Fill>
py::object stack(BatchMemory& memory, std::uint32_t dtype, std::size_t count,
                 const engine::View& row, Fill fill) {
  if (!memory.stacks_packed(row)) return {};
  const std::size_t row_size = row.dense_size();
  BatchMemory::Block block = memory.allocate(dtype, count, row);
  for (std::size_t index = 0; index < count; ++index) fill(index, block.data + (index * row_size));
  return finish(std::move(block), count * row_size);
}

// The same for packed rows. Those that fetch() has already put in their places stay there.
py::object stack_packed(BatchMemory& memory, std::uint32_t dtype, const engine::View& row,
                        const std::vector<const std::byte*>& rows) {
  const std::size_t size = row.dense_size();
  if (auto block = memory.take_filled(dtype, row, rows)) {
    return finish(std::move(*block), rows.size() * size);
  }
  return stack(memory, dtype, rows.size(), row, [&](std::size_t index, std::byte* target) {
    engine::copy_row(target, rows[index], size, rows.size() * size);
  });
}

bool all_of_one_type(const Column& column) {
  return std::ranges::all_of(column, [&](const py::object& item) {
    return Py_TYPE(item.ptr()) == Py_TYPE(column.front().ptr());
  });
}

// Each method returns a null object to give way to torch.
class Collator {
 public:
  Collator(BatchMemory& memory, const py::function& torch_collate)
      : memory_(memory), torch_collate_(torch_collate) {}

  // Torch hands a column of strings back as it came: a tuple below a sequence, else a list.
  template <typename Container>
  py::object collate(const Column& column, std::size_t depth) {
    if (depth < engine::kMaxDepth && all_of_one_type(column)) {
      if (py::object result = uniform(column, depth)) return result;
    }
    Container samples(column.size());
    for (std::size_t index = 0; index < column.size(); ++index) samples[index] = column[index];
    return torch_collate_(samples);
  }

 private:
  py::object uniform(const Column& column, std::size_t depth) {
    PyObject* first = column.front().ptr();
    if (torch_.is_tensor(first)) return tensors(column);
    if (PyTuple_CheckExact(first) || PyList_CheckExact(first)) return sequences(column, depth);
    if (PyDict_CheckExact(first)) return dicts(column, depth);
    if (PyLong_CheckExact(first)) return numbers<std::int64_t>(column, small_int);
    if (PyFloat_CheckExact(first)) {
      return numbers<double>(column,
                             [](PyObject* item) { return std::optional(PyFloat_AS_DOUBLE(item)); });
    }
    if (PyBool_Check(first)) {
      return numbers<bool>(column, [](PyObject* item) { return std::optional(item == Py_True); });
    }
    if (const auto array = plain_array(first)) return arrays(column, *array);
    return numpy_scalars(column);
  }

  py::object sequences(const Column& column, std::size_t depth) {
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(column.front().ptr());
    std::vector<Column> fields(static_cast<std::size_t>(size), Column(column.size()));
    for (std::size_t row = 0; row < column.size(); ++row) {
      if (PySequence_Fast_GET_SIZE(column[row].ptr()) != size) return {};
      PyObject* const* items = PySequence_Fast_ITEMS(column[row].ptr());
      for (std::size_t field = 0; field < fields.size(); ++field) {
        fields[field][row] = py::reinterpret_borrow<py::object>(items[field]);
      }
    }
    py::list result;
    for (const Column& field : fields) result.append(collate<py::tuple>(field, depth + 1));
    return result;
  }

  py::object dicts(const Column& column, std::size_t depth) {
    const py::list keys(column.front());
    std::vector<Column> fields(keys.size(), Column(column.size()));
    for (std::size_t row = 0; row < column.size(); ++row) {
      for (std::size_t field = 0; field < fields.size(); ++field) {
        PyObject* item = PyDict_GetItem(column[row].ptr(), PyList_GET_ITEM(keys.ptr(), field));
        if (item == nullptr) return {};
        fields[field][row] = py::reinterpret_borrow<py::object>(item);
      }
    }
    py::dict result;
    for (std::size_t field = 0; field < fields.size(); ++field) {
      result[keys[field]] = collate<py::list>(fields[field], depth + 1);
    }
    return result;
  }

  py::object tensors(const Column& column) {
    const auto plain = torch_.plain(column.front());
    if (!plain) return {};
    const std::vector<const std::byte*> rows = torch_.data_if_alike(column, *plain);
    if (rows.empty()) return {};
    return stack_packed(memory_, plain->dtype, torch_.view(column.front(), *plain), rows);
  }

  py::object arrays(const Column& column, const py::array& first) {
    const int type_number = first.dtype().num();
    const auto dtype = torch_.dtype_like(py::dtype(type_number));
    engine::View row = view_of(first);
    if (!dtype || row.dense_size() == 0) return {};
    // Torch refuses an array with any other stride.
    const auto whole_items = [size = first.itemsize()](py::ssize_t stride) {
      return stride == size || (stride >= 0 && stride % size == 0);
    };
    const auto* model = py::detail::array_proxy(first.ptr());
    std::vector<const std::byte*> packed;
    packed.reserve(column.size());
    for (const py::object& item : column) {
      const auto* array = py::detail::array_proxy(item.ptr());
      const auto rank = static_cast<std::size_t>(array->nd);
      const bool is_packed = (array->flags & py::array::c_style) != 0;
      if (is_packed) packed.push_back(reinterpret_cast<const std::byte*>(array->data));
      const auto is_alike = [&] {
        const auto plain = plain_array(item);
        return plain && plain->dtype().num() == type_number;
      };
      if ((array->descr != model->descr && !is_alike()) ||
          !std::ranges::equal(row.shape, std::span(array->dimensions, rank)) ||
          !std::ranges::all_of(std::span(array->strides, rank), whole_items)) {
        return {};
      }
    }
    if (packed.size() == column.size()) return stack_packed(memory_, *dtype, row, packed);
    return stack(memory_, *dtype, column.size(), row, [&](std::size_t index, std::byte* target) {
      const auto array = py::reinterpret_borrow<py::array>(column[index]);
      row.data = static_cast<const std::byte*>(array.data());
      std::copy_n(array.strides(), array.ndim(), row.strides.begin());
      engine::copy_dense(target, row);
    });
  }

  template <typename Number, typename Read>
  py::object numbers(const Column& column, Read read) {
    if (!std::ranges::all_of(column, [&](auto& item) { return read(item.ptr()).has_value(); })) {
      return {};
    }
    const std::uint32_t dtype = torch_.dtype_like(py::dtype::of<Number>()).value();
    return stack(memory_, dtype, column.size(), {.item_size = sizeof(Number)},
                 [&](std::size_t index, std::byte* target) {
                   const Number number = read(column[index].ptr()).value();
                   std::memcpy(target, &number, sizeof number);
                 });
  }

  py::object numpy_scalars(const Column& column) {
    const auto dtype = torch_.dtype_of_scalar(py::type::handle_of(column.front()));
    if (!dtype) return {};
    const std::size_t size = torch_.dtype(*dtype).item_size;
    return stack(memory_, *dtype, column.size(), {.item_size = size},
                 [&](std::size_t index, std::byte* target) {
                   Py_buffer buffer;
                   if (PyObject_GetBuffer(column[index].ptr(), &buffer, PyBUF_SIMPLE) != 0) {
                     throw py::error_already_set();
                   }
                   std::memcpy(target, buffer.buf, size);
                   PyBuffer_Release(&buffer);
                 });
  }

  const TorchApi& torch_ = TorchApi::get();
  BatchMemory& memory_;
  const py::function& torch_collate_;
};

py::object gather_rows(BatchMemory& memory, py::handle tensor, std::span<const std::int64_t> rows) {
  const TorchApi& torch = TorchApi::get();
  const auto plain = torch.plain(tensor);
  if (!plain || plain->requires_grad) return {};
  engine::View row = torch.view(tensor, *plain);
  if (row.shape.empty() || row.data == nullptr || row.dense_size() == 0) return {};
  const std::byte* start = row.data;
  const std::int64_t length = row.shape.front();
  const std::int64_t stride = row.strides.front();
  if (!std::ranges::all_of(rows, [&](std::int64_t at) { return at >= -length && at < length; })) {
    return {};
  }
  row.shape.erase(row.shape.begin());
  row.strides.erase(row.strides.begin());
  const std::size_t packed = row.is_row_major() ? row.dense_size() : 0;
  return stack(memory, plain->dtype, rows.size(), row, [&](std::size_t index, std::byte* target) {
    row.data = start + (stride * (rows[index] < 0 ? rows[index] + length : rows[index]));
    if (packed == 0) return engine::copy_dense(target, row);
    engine::copy_row(target, row.data, packed, rows.size() * packed);
  });
}

}  // namespace

py::object collate(BatchMemory& memory, const py::list& samples,
                   const py::function& torch_collate) {
  if (samples.empty()) return torch_collate(samples);
  Column column;
  column.reserve(samples.size());
  for (const py::handle sample : samples) {
    column.push_back(py::reinterpret_borrow<py::object>(sample));
  }
  try {
    py::object batch = Collator(memory, torch_collate).collate<py::list>(column, 0);
    memory.forget_filled();
    return batch;
  } catch (const std::exception&) {
    memory.forget_filled();
    throw;
  }
}

py::object gather(BatchMemory& memory, const py::tuple& tensors, const py::list& indices) {
  const auto rows = small_ints(indices.ptr());
  if (!rows || rows->empty()) return py::none();
  py::list batch;
  for (const py::handle tensor : tensors) {
    const py::object stacked = gather_rows(memory, tensor, *rows);
    if (!stacked) return py::none();
    batch.append(stacked);
  }
  return batch;
}

}  // namespace ringloader::python
