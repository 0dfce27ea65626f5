#include "torch_api.hpp"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>

namespace ringloader::python {
namespace {

constexpr std::size_t kNumpyMaxRank = 32;

// An attribute's name, interned on first use. The GIL guards it.
class Name {
 public:
  constexpr explicit Name(const char* text) : text_(text) {}

  PyObject* operator*() {
    if (interned_ == nullptr)
      interned_ = checked(PyUnicode_InternFromString(text_)).release().ptr();
    return interned_;
  }
  py::object of(py::handle object) { return checked(PyObject_GetAttr(object.ptr(), **this)); }
  py::object call(py::handle object) {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), **this));
  }

 private:
  const char* text_;
  PyObject* interned_ = nullptr;
};

namespace name {
constinit Name data_ptr("data_ptr"), device("device"), dtype("dtype"), is_conj("is_conj"),
    is_contiguous("is_contiguous"), is_cpu("is_cpu"), is_leaf("is_leaf"), is_neg("is_neg"),
    is_nested("is_nested"), is_shared("is_shared"), keeper("_ringloader_keeper"), layout("layout"),
    nbytes("nbytes"), requires_grad("requires_grad"), shape("shape"), stride("stride"),
    torch("torch"), untyped_storage("untyped_storage");
}  // namespace name

bool is_true(const py::object& flag) {
  return flag.ptr() == Py_True;
}

const std::byte* address_of(py::handle object) {
  return static_cast<const std::byte*>(PyLong_AsVoidPtr(name::data_ptr.call(object).ptr()));
}

engine::Dims dims_of(const py::object& tuple, std::int64_t scale = 1) {
  engine::Dims dims(static_cast<std::size_t>(PyTuple_GET_SIZE(tuple.ptr())));
  for (std::size_t dim = 0; dim < dims.size(); ++dim) {
    dims[dim] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), dim)) * scale;
  }
  return dims;
}

dlpack::Tensor read(dlpack::Read reader, py::handle tensor) {
  dlpack::Tensor result{};
  if (reader(tensor.ptr(), &result) != 0) throw py::error_already_set();
  return result;
}

const std::byte* data_if_like(const dlpack::Tensor& tensor, const dlpack::Tensor& model) {
  if (tensor.data == nullptr || tensor.device_type != dlpack::kCpu || tensor.dtype != model.dtype ||
      tensor.rank != model.rank) {
    return nullptr;
  }
  std::int64_t packed = 1;
  for (std::int32_t dim = tensor.rank; dim-- > 0; packed *= tensor.shape[dim]) {
    if (tensor.shape[dim] != model.shape[dim]) return nullptr;
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != packed) return nullptr;
  }
  return tensor.data + tensor.byte_offset;
}

const std::byte* data_if_like(py::handle tensor, py::handle dtype, py::handle shape) {
  const bool alike = name::dtype.of(tensor).is(dtype) && is_true(name::is_cpu.of(tensor)) &&
                     name::shape.of(tensor).equal(shape) &&
                     is_true(name::is_contiguous.call(tensor));
  return alike ? address_of(tensor) : nullptr;
}

py::tuple tuple_of(const engine::Dims& dims, std::int64_t unit = 1) {
  py::tuple tuple(dims.size());
  for (std::size_t dim = 0; dim < dims.size(); ++dim) {
    PyTuple_SET_ITEM(tuple.ptr(), dim, py::int_(dims[dim] / unit).release().ptr());
  }
  return tuple;
}

// FNV-1a.
std::uint32_t hash_of_name(const std::string& text) {
  std::uint32_t hash = 2166136261;
  for (const char letter : text) hash = (hash ^ static_cast<std::uint8_t>(letter)) * 16777619;
  return hash;
}

constinit const TorchApi* loaded = nullptr;

}  // namespace

TorchApi::TorchApi() {
  const py::module_ torch = py::module_::import("torch");
  const py::object tensors = callbacks.import_torch();
  tensor_type_ = torch.attr("Tensor");
  read_tensor_ = dlpack::reader_of(tensor_type_);
  strided_ = torch.attr("strided");
  from_numpy_ = torch.attr("from_numpy");
  empty_ = torch.attr("empty");
  dtype_keyword_ = py::make_tuple(py::handle(*name::dtype));
  empty_strided_ = torch.attr("empty_strided");
  cpu_ = torch.attr("device")("cpu");
  dtype_and_device_ = py::make_tuple(py::handle(*name::dtype), py::handle(*name::device));
  storage_type_ = torch.attr("UntypedStorage");
  tensor_on_ = tensors.attr("tensor_on");
  is_sole_owner_ = tensors.attr("is_sole_owner");
  for (const py::handle row : tensors.attr("dtypes")()) {
    const auto [dtype, carrier, is_carrier, scalar_type] =
        row.cast<std::tuple<py::object, py::dtype, bool, py::object>>();
    dtypes_.push_back({dtype, static_cast<std::size_t>(carrier.itemsize()), carrier, is_carrier,
                       is_true(dtype.attr("is_complex")), carrier.kind() == 'b', scalar_type,
                       hash_of_name(py::str(dtype))});
  }
}

// No function-local static: importing releases the GIL, and its lock would then deadlock.
const TorchApi& TorchApi::get() {
  if (loaded == nullptr) loaded = new TorchApi;
  return *loaded;
}

const TorchApi* TorchApi::if_imported() {
  if (loaded != nullptr) return loaded;
  PyObject* const torch = PyDict_GetItem(PyImport_GetModuleDict(), *name::torch);
  return torch != nullptr && torch != Py_None ? &get() : nullptr;  // None bars the import.
}

std::optional<TorchApi::Plain> TorchApi::plain(py::handle tensor) const {
  if (!is_tensor(tensor) || !is_true(name::is_cpu.of(tensor)) ||
      !name::layout.of(tensor).is(strided_) || is_true(name::is_nested.of(tensor)) ||
      is_true(name::is_neg.call(tensor))) {
    return std::nullopt;
  }
  const py::object dtype = name::dtype.of(tensor);
  const auto known =
      std::ranges::find_if(dtypes_, [&](const Dtype& entry) { return entry.dtype.is(dtype); });
  const bool requires_grad = is_true(name::requires_grad.of(tensor));
  if (known == dtypes_.end() || (known->is_complex && is_true(name::is_conj.call(tensor))) ||
      (requires_grad && !is_true(name::is_leaf.of(tensor)))) {
    return std::nullopt;
  }
  return Plain{static_cast<std::uint32_t>(known - dtypes_.begin()), requires_grad};
}

engine::View TorchApi::view(py::handle tensor, const Plain& plain) const {
  const std::size_t item_size = dtypes_[plain.dtype].item_size;
  return {address_of(tensor), item_size, dims_of(name::shape.of(tensor)),
          dims_of(name::stride.call(tensor), static_cast<std::int64_t>(item_size))};
}

// This runs for every sample, so it asks less than plain() does: a tensor of another layout has no
// shape, is not contiguous or has no data, and says so with an exception.
std::vector<const std::byte*> TorchApi::data_if_alike(std::span<const py::object> tensors,
                                                      const Plain& first) const {
  const Dtype& type = dtypes_[first.dtype];
  dlpack::Tensor model{};
  const bool by_dlpack = read_tensor_ != nullptr && type.is_carrier;
  const py::object shape = name::shape.of(tensors.front());
  std::vector<const std::byte*> rows;
  rows.reserve(tensors.size());
  try {
    if (by_dlpack) model = read(read_tensor_, tensors.front());
    for (const py::object& tensor : tensors) {
      rows.push_back(by_dlpack ? data_if_like(read(read_tensor_, tensor), model)
                               : data_if_like(tensor, type.dtype, shape));
      if (rows.back() == nullptr || is_true(name::requires_grad.of(tensor)) ||
          is_true(name::is_neg.call(tensor)) ||
          (type.is_complex && is_true(name::is_conj.call(tensor)))) {
        return {};
      }
    }
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {};
  }
  return rows;
}

py::object TorchApi::storage(py::handle tensor) const {
  return name::untyped_storage.call(tensor);
}

engine::ByteSpan TorchApi::bytes(py::handle storage) const {
  return {address_of(storage), PyLong_AsSize_t(name::nbytes.call(storage).ptr())};
}

// The class's method, since a storage in a segment of ringloader's has one of its own.
bool TorchApi::is_shared(py::handle storage) const {
  const py::object method = name::is_shared.of(storage_type_);
  return is_true(checked(PyObject_CallOneArg(method.ptr(), storage.ptr())));
}

bool TorchApi::is_sole_owner(py::handle tensor) const {
  return is_true(is_sole_owner_(tensor));
}

const TorchApi::Dtype& TorchApi::dtype(std::uint32_t code) const {
  if (code >= dtypes_.size()) throw engine::CorruptBatch("a tensor has an unknown dtype");
  return dtypes_[code];
}

std::uint32_t TorchApi::dtype_stored_as(std::uint32_t stored_code) const {
  const auto found = std::ranges::find(dtypes_, stored_code, &Dtype::stored_code);
  return static_cast<std::uint32_t>(found - dtypes_.begin());
}

std::optional<std::uint32_t> TorchApi::dtype_like(const py::dtype& numpy) const {
  for (std::uint32_t code = 0; code < dtypes_.size(); ++code) {
    if (dtypes_[code].is_carrier && dtypes_[code].carrier.is(numpy)) return code;
  }
  return std::nullopt;
}

std::optional<std::uint32_t> TorchApi::dtype_of_scalar(py::handle type) const {
  for (std::uint32_t code = 0; code < dtypes_.size(); ++code) {
    if (dtypes_[code].scalar_type.is(type)) return code;
  }
  return std::nullopt;
}

// The array keeps the memory for as long as the storage points at it. share_memory_() repoints the
// storage while an earlier .numpy() still reads ours, so the storage object keeps the memory too.
py::object TorchApi::wrap(const Dtype& type, const engine::View& view,
                          const engine::Storage& memory, py::object& storage) const {
  const py::object keeper = keeper_of(memory);
  const py::array array(type.carrier, view.shape, view.strides, view.data, keeper);
  py::object tensor = checked(PyObject_CallOneArg(from_numpy_.ptr(), array.ptr()));
  storage = this->storage(tensor);
  py::setattr(storage, *name::keeper, keeper);
  return tensor;
}

py::object TorchApi::empty(std::uint32_t dtype, const engine::Dims& shape, std::byte*& data) const {
  const py::tuple size = tuple_of(shape);
  const std::array arguments{size.ptr(), dtypes_[dtype].dtype.ptr()};
  py::object tensor =
      checked(PyObject_Vectorcall(empty_.ptr(), arguments.data(), 1, dtype_keyword_.ptr()));
  if (!is_tensor(tensor) || !is_true(name::is_cpu.of(tensor))) {
    throw std::runtime_error("torch's default device was changed while a batch was being loaded");
  }
  data = const_cast<std::byte*>(address_of(tensor));
  return tensor;
}

py::object TorchApi::empty_like(const engine::Layout& layout, std::byte*& data) const {
  const engine::View& view = layout.view;
  const Dtype& type = dtype(layout.header.element.dtype);
  if (type.item_size != view.item_size) throw engine::CorruptBatch("a dtype has the wrong size");
  const py::tuple size = tuple_of(view.shape);
  const py::tuple strides = tuple_of(view.strides, static_cast<std::int64_t>(view.item_size));
  const std::array arguments{size.ptr(), strides.ptr(), type.dtype.ptr(), cpu_.ptr()};
  py::object tensor = checked(
      PyObject_Vectorcall(empty_strided_.ptr(), arguments.data(), 2, dtype_and_device_.ptr()));
  if (!is_tensor(tensor)) throw std::runtime_error("a mode of torch's makes tensors of its own");
  data = const_cast<std::byte*>(address_of(tensor));
  return tensor;
}

py::object TorchApi::make_storage(const engine::Storage& memory) const {
  // Torch leaves an empty storage free to grow, which a buffer for `out=` counts on.
  if (memory.size == 0) return storage_type_(py::arg("device") = "cpu");
  const Dtype& byte = dtypes_[dtype_like(py::dtype::of<std::uint8_t>()).value()];
  py::object storage;
  wrap(byte, {memory.data, 1, {static_cast<std::int64_t>(memory.size)}, {1}}, memory, storage);
  return storage;
}

py::object TorchApi::make_tensor(const engine::Layout& layout, const engine::Storage& memory,
                                 py::object& storage) const {
  const engine::View& view = layout.view;
  const Dtype& type = dtype(layout.header.element.dtype);
  if (type.item_size != view.item_size) throw engine::CorruptBatch("a dtype has the wrong size");

  py::object tensor;
  if (!storage && type.is_carrier && view.shape.size() <= kNumpyMaxRank && memory.size > 0 &&
      view.reach() == memory.size) {
    tensor = wrap(type, view, memory, storage);
  } else {
    if (!storage) storage = make_storage(memory);
    engine::Dims strides = view.strides;
    for (std::int64_t& stride : strides) stride /= static_cast<std::int64_t>(view.item_size);
    tensor =
        tensor_on_(storage, type.dtype, layout.header.offset / view.item_size, view.shape, strides);
  }
  if ((layout.header.element.flags & kRequiresGrad) != 0) {
    py::setattr(tensor, *name::requires_grad, Py_True);
  }
  return tensor;
}

py::object keeper_of(const engine::Storage& memory) {
  auto owner = std::make_unique<std::shared_ptr<void>>(memory.owner);
  py::object keeper = checked(PyCapsule_New(owner.get(), nullptr, [](PyObject* capsule) {
    delete static_cast<std::shared_ptr<void>*>(PyCapsule_GetPointer(capsule, nullptr));
  }));
  std::ignore = owner.release();
  return keeper;
}

std::shared_ptr<void> own(py::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            const py::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

}  // namespace ringloader::python
