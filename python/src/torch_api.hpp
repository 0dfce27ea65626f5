// Torch, reached through Python. Linking libtorch would tie the module to one version of it.
#pragma once

#include <pybind11/numpy.h>

#include <optional>
#include <vector>

#include "dlpack.hpp"
#include "python.hpp"
#include "ringloader/batch/decoder.hpp"

namespace ringloader::python {

/// A bit of Element::flags.
inline constexpr std::uint32_t kRequiresGrad = 1;

class TorchApi {
 public:
  struct Dtype {
    py::object dtype;
    std::size_t item_size;
    /// The same type in NumPy or, where NumPy has none, an integer of its size.
    py::dtype carrier;
    bool is_carrier;
    bool is_complex;
    bool is_bool;
    py::object scalar_type;     ///< See dtype_of_scalar(). May be None.
    std::uint32_t stored_code;  ///< A hash of its name, which holds for every version of torch.
  };

  /// A strided CPU tensor of exactly the class Tensor, whose memory holds its values as they are.
  struct Plain {
    std::uint32_t dtype;
    bool requires_grad;
  };

  /// Imports torch.
  static const TorchApi& get();
  /// Null if the program has not imported torch, and so has no tensors.
  static const TorchApi* if_imported();

  bool is_tensor(py::handle object) const { return py::type::handle_of(object).is(tensor_type_); }
  std::optional<Plain> plain(py::handle tensor) const;
  engine::View view(py::handle tensor, const Plain& plain) const;
  /// The data of each tensor, if all are plain, contiguous, without need of a gradient, and of the
  /// first one's dtype and shape. Otherwise empty. All must be of exactly the class Tensor.
  std::vector<const std::byte*> data_if_alike(std::span<const py::object> tensors,
                                              const Plain& first) const;

  py::object storage(py::handle tensor) const;
  engine::ByteSpan bytes(py::handle storage) const;
  bool is_shared(py::handle storage) const;
  /// Whether the caller has the only way to the tensor's memory, given the only reference to it.
  bool is_sole_owner(py::handle tensor) const;

  /// What torch.empty() gives. `data` is set to its memory.
  py::object empty(std::uint32_t dtype, const engine::Dims& shape, std::byte*& data) const;
  /// A tensor on `memory`. `storage` is its UntypedStorage, which the first call for it makes.
  py::object make_tensor(const engine::Layout& layout, const engine::Storage& memory,
                         py::object& storage) const;
  /// A tensor with this layout. `data` is set to its memory, which is torch's own.
  py::object empty_like(const engine::Layout& layout, std::byte*& data) const;
  py::object make_storage(const engine::Storage& memory) const;

  const Dtype& dtype(std::uint32_t code) const;
  std::uint32_t dtype_stored_as(std::uint32_t stored_code) const;
  /// The dtype that torch.as_tensor() gives to an array of this type.
  std::optional<std::uint32_t> dtype_like(const py::dtype& numpy) const;
  /// The dtype that it gives to a list of NumPy scalars of this class, if it keeps their bits.
  std::optional<std::uint32_t> dtype_of_scalar(py::handle type) const;

 private:
  TorchApi();

  py::object wrap(const Dtype& type, const engine::View& view, const engine::Storage& memory,
                  py::object& storage) const;

  py::object tensor_type_;
  dlpack::Read read_tensor_;
  py::object strided_;
  py::object from_numpy_;
  py::object empty_;
  py::object empty_strided_;
  py::object cpu_;
  py::tuple dtype_keyword_;
  py::tuple dtype_and_device_;
  py::object storage_type_;
  py::object tensor_on_;
  py::object is_sole_owner_;
  std::vector<Dtype> dtypes_;
};

/// A Python object that holds the memory.
py::object keeper_of(const engine::Storage& memory);

/// An owner that holds the object. Any thread may drop it.
std::shared_ptr<void> own(py::object object);

}  // namespace ringloader::python
