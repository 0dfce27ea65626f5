#pragma once

#include <pybind11/numpy.h>

#include <optional>

#include "python.hpp"
#include "ringloader/batch/view.hpp"

namespace ringloader::python {

/// NumPy's type numbers below this are booleans and numbers, and so is float16's.
inline constexpr int kNumpyObject = 17;
inline constexpr int kNumpyVoid = 20;
inline constexpr int kNumpyHalf = 23;

inline bool is_numeric(std::int64_t type_number) {
  return (type_number >= 0 && type_number < kNumpyObject) || type_number == kNumpyHalf;
}

/// Set if `object` is exactly an ndarray, of a built-in numeric type in this machine's byte order.
inline std::optional<py::array> plain_array(py::handle object) {
  if (Py_TYPE(object.ptr()) != py::detail::npy_api::get().PyArray_Type_) return std::nullopt;
  auto array = py::reinterpret_borrow<py::array>(object);
  const py::dtype dtype = array.dtype();
  if (!is_numeric(dtype.num())) return std::nullopt;
  if (dtype.is(py::dtype(dtype.num()))) return array;
  // An array that has been unpickled has a copy of its dtype.
  if (!dtype.attr("isnative").cast<bool>() || !dtype.attr("metadata").is_none()) {
    return std::nullopt;
  }
  return array;
}

/// Set if `object` is exactly an ndarray whose elements are bytes with no meaning.
inline std::optional<py::array> raw_array(py::handle object) {
  if (Py_TYPE(object.ptr()) != py::detail::npy_api::get().PyArray_Type_) return std::nullopt;
  auto array = py::reinterpret_borrow<py::array>(object);
  const py::dtype dtype = array.dtype();
  const bool is_raw = dtype.num() == kNumpyVoid && dtype.itemsize() > 0 && !dtype.has_fields() &&
                      dtype.attr("metadata").is_none();
  return is_raw ? std::optional(array) : std::nullopt;
}

inline engine::View view_of(const py::array& array) {
  return {static_cast<const std::byte*>(array.data()), static_cast<std::size_t>(array.itemsize()),
          engine::Dims(array.shape(), array.shape() + array.ndim()),
          engine::Dims(array.strides(), array.strides() + array.ndim())};
}

}  // namespace ringloader::python
