"""Every private name of torch that ringloader uses, and what the engine needs to know of tensors.

Each name is looked up once, here. Most serve a shortcut: such a name is None in a torch that lacks
it, and its users then take the plain route.
"""

import functools
import pkgutil
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

OPTIONAL_NAMES: list[str] = []


def _required(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        message = f"ringloader needs {name}, which torch {torch.__version__} does not have"
        raise ImportError(message) from error


def _optional(name: str) -> Any:
    OPTIONAL_NAMES.append(name)
    try:
        return _required(name)
    except ImportError:
        return None


if TYPE_CHECKING:
    from torch.utils.data.dataloader import _BaseDataLoaderIter as BaseIterator
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as WorkersIterator
    from torch.utils.data.dataloader import _SingleProcessDataLoaderIter as LocalIterator
else:
    BaseIterator = _required("torch.utils.data.dataloader:_BaseDataLoaderIter")
    WorkersIterator = _required("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter")
    LocalIterator = _required("torch.utils.data.dataloader:_SingleProcessDataLoaderIter")
__all__ = ["BaseIterator", "LocalIterator", "Tensor", "UntypedStorage", "WorkersIterator"]
# The private attributes of those classes that the iterators read, set or override.
ITERATOR_ATTRIBUTES = {
    *["_IterableDataset_len_called", "_base_seed", "_dataset", "_drop_last", "_index_sampler"],
    *["_num_workers", "_num_yielded", "_pin_memory", "_pin_memory_device", "_profile_name"],
    *["_rank", "_sampler_iter", "_shared_seed", "_timeout", "_world_size", "_next_data", "_reset"],
    *["_in_order", "_prefetch_factor", "_rcvd_idx", "_send_idx", "_shutdown", "_shutdown_workers"],
    *["_tasks_outstanding", "_workers"],
}

_ITERABLE_KIND = _required("torch.utils.data.dataloader:_DatasetKind.Iterable")
_worker_module = _required("torch.utils.data._utils.worker")
_WorkerInfo = _required("torch.utils.data._utils.worker:WorkerInfo")
without_overrides = _required("torch._C:DisableTorchFunction")
pin_memory = _required("torch.utils.data._utils.pin_memory:pin_memory")
is_capturing: Callable[[], bool] = _required("torch._C:_cuda_isCurrentStreamCapturing")

_set_thread_name = _optional("torch.multiprocessing:_set_thread_name")
_new_shared = _optional("torch:UntypedStorage._new_shared")
_storage_use_count = _optional("torch._C:_storage_Use_Count")
_storage_address = _optional("torch:UntypedStorage._cdata")
_swap_memory = _optional("torch:UntypedStorage._swap_data_ptr_")
_tensor_use_count = _optional("torch:Tensor._use_count")
_version = _optional("torch:Tensor._version")
generator_address = _optional("torch:Generator._cdata")
_rebuild_from_type = _optional("torch._tensor:_rebuild_from_type_v2")
_rebuild_tensor = [_optional(f"torch._utils:_rebuild_tensor_v{version}") for version in (2, 3)]
profiler_may_be_on: Callable[[], bool] = _optional("torch._C:_autograd._profiler_enabled") or (
    lambda: True
)

COLLATE_MODULE = "torch.utils.data._utils.collate"
collate = _optional(f"{COLLATE_MODULE}:collate")
collate_fn_map = _optional(f"{COLLATE_MODULE}:default_collate_fn_map")
STOCK_COLLATE_FN_MAP = [
    (kind, _optional(f"{COLLATE_MODULE}:collate_{name}_fn"))
    for kind, name in [
        (torch.Tensor, "tensor"),
        (np.ndarray, "numpy_array"),
        ((np.bool_, np.number, np.object_), "numpy_scalar"),
        (float, "float"),
        (int, "int"),
        (str, "str"),
        (bytes, "str"),
    ]
]
_collate_module = _optional(COLLATE_MODULE)
_builtins = _optional("torch._C:_VariableFunctions")
_function_modes = _optional("torch._C:_len_torch_function_stack")
_dispatch_modes = _optional("torch._C:_len_torch_dispatch_stack")
_default_device = _optional("torch._C:_get_default_device")
_dual_level = _optional("torch.autograd.forward_ad:_current_level")
_share_descriptor = _optional("torch:UntypedStorage._share_fd_cpu_")
_rebuild_from_descriptor = _optional("torch.multiprocessing.reductions:rebuild_storage_fd")


_CAN_SEE_COLLATE = None not in (collate_fn_map, _builtins, _collate_module)
_CAN_SEE_MODES = None not in (_function_modes, _dispatch_modes, _default_device)
# What a call of a module goes through before its `forward`.
CALL_METHODS = ("__call__", "_wrapped_call_impl", "_call_impl")


def has_modes() -> bool:
    """Whether a mode or a default device may change what torch's functions do."""
    return not _CAN_SEE_MODES or bool(
        _function_modes() or _dispatch_modes() or _default_device() != "cpu"
    )


def hooks_of_all_modules() -> list[dict[Any, Any]]:
    """The registries of the hooks that run with every module's call."""
    found = vars(torch.nn.modules.module).items()
    prefixes = ("_global_forward", "_global_backward")
    return [hooks for name, hooks in found if name.startswith(prefixes) and isinstance(hooks, dict)]


def collate_is_unchanged() -> bool:
    """Whether `default_collate`, and all that it calls, now does what torch ships it to do."""
    return (
        _CAN_SEE_COLLATE
        and _collate_module.collate is collate
        and list(_collate_module.default_collate_fn_map.items()) == STOCK_COLLATE_FN_MAP
        and torch.stack is _builtins.stack
        and torch.tensor is _builtins.tensor
        and torch.as_tensor is _builtins.as_tensor
        and not has_modes()
        and (_dual_level is None or torch.autograd.forward_ad._current_level < 0)
    )


def reads_a_stream(loader: Any) -> bool:
    """Not the same as having an IterableDataset: fastai's loader says so for its own class."""
    return bool(loader._dataset_kind == _ITERABLE_KIND)


def is_batched(loader: Any) -> bool:
    return bool(loader._auto_collation)


def index_sampler(loader: Any) -> Any:
    """What yields the loader's requests: its batch sampler, or else its sampler."""
    return loader._index_sampler


def name_worker_thread() -> None:
    if _set_thread_name is not None:
        _set_thread_name("pt_data_worker")


def with_initial_seed_of(own: bytes, state: bytes) -> bytes:
    """The state of a CPU generator begins with the seed that `initial_seed()` reports."""
    return own[:8] + state[8:]


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its elements lie at `data_ptr()`, by its strides, and are all that it holds."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (
        is_wrapper or tensor.is_nested or tensor.is_quantized
    )


def set_worker_info(**fields: Any) -> None:
    """Sets what `get_worker_info()` returns. With no fields, this process is no worker."""
    _worker_module._worker_info = _WorkerInfo(**fields) if fields else None


def divert_shared_storage(allocate: Callable[[int, bool], Any] | None) -> None:
    """In a worker, torch's collate functions and those of MONAI and PyG get their memory from
    `_new_shared`. `allocate(size, zeroed)` now gives it, unless it returns None.
    None in its place undoes this."""
    stacks_tensors = getattr(STOCK_COLLATE_FN_MAP[0][1], "__code__", None)

    def new_shared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
        caller = sys._getframe(1).f_back  # It comes by way of TypedStorage.
        will_be_filled = caller is not None and caller.f_code is stacks_tensors
        if caller is not None and will_be_filled:
            batch = caller.f_locals.get("batch")
            if batch and size < len(batch) * batch[0].nbytes:
                # This names the unequal shapes. Torch would only fail to resize the storage.
                torch.stack(batch)
        storage = None
        if allocate and torch.device(device).type == "cpu" and 0 < size <= sys.maxsize:
            storage = allocate(size, not will_be_filled)
        return _new_shared(size, device=device) if storage is None else storage

    if _new_shared is not None:
        diverted = classmethod(new_shared if allocate else _new_shared.__func__)
        torch.UntypedStorage._new_shared = diverted  # type: ignore[method-assign, assignment]


# Set in a worker. It sends a descriptor with the batch, and returns what stands for it, or None.
attach_descriptor: Callable[[int], Any] | None = None


def _reduce_shared(storage: torch.UntypedStorage) -> Any:
    """Torch's own reduction has the worker keep the descriptor until the parent asks for it. That
    leaks it if the batch is dropped, and loses the batch if the worker ends."""
    if attach_descriptor is None or None in (_share_descriptor, _rebuild_from_descriptor):
        return NotImplemented
    strategy = torch.multiprocessing.get_sharing_strategy()
    if strategy != "file_descriptor" or not storage.nbytes():
        return NotImplemented
    descriptor, size = _share_descriptor(storage)
    if (attachment := attach_descriptor(descriptor)) is None:
        return NotImplemented
    return _rebuild_from_descriptor, (type(storage), attachment, size)


def edit_count(tensor: torch.Tensor) -> int | None:
    """A number that rises with each in-place edit. None where torch keeps none."""
    return None if _version is None or tensor.is_inference() else tensor._version


# torch.as_tensor() keeps the bits of these scalars when it is given a list of them.
_EXACT_SCALARS = {"bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"}
_IN_NUMPY = _EXACT_SCALARS | {"uint16", "uint32", "uint64", "float16", "complex64", "complex128"}


def dtypes() -> list[tuple[torch.dtype, np.dtype[Any], bool, type | None]]:
    """The rows of `TorchApi::Dtype`, in an order that is the same in every process."""
    found = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    rows = []
    for dtype in sorted(found, key=str):
        name = str(dtype).removeprefix("torch.")
        if name.startswith("q"):  # A quantized tensor is more than its elements.
            continue
        carrier = np.dtype(name if name in _IN_NUMPY else f"i{dtype.itemsize}")
        scalar = carrier.type if name in _EXACT_SCALARS else None
        rows.append((dtype, carrier, name in _IN_NUMPY, scalar))
    return rows


def tensor_on(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def _holders(tensor: Any) -> tuple[int, int, int]:
    storage = tensor.untyped_storage()
    in_torch = _storage_use_count(storage._cdata)
    return tensor._use_count(), in_torch, sys.getrefcount(storage)


@functools.cache
def _holders_of_a_new_tensor() -> tuple[int, int, int]:
    return _holders(torch.empty(1, device="cpu"))


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether a copy can take the tensor's place: nothing else holds it or its storage, torch
    allocated its memory, and it has no attributes."""
    if None in (_storage_use_count, _storage_address, _tensor_use_count):  # As in torch 2.6 (CPU).
        return False
    if vars(tensor) or _holders(tensor) != _holders_of_a_new_tensor():
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not weakref.getweakrefcount(storage)


BYTE = torch.uint8
# A storage in a segment of ringloader's says that it is shared too, but not through this.
is_shared_by_torch: Callable[[Any], bool] = torch.UntypedStorage.is_shared


def _yes() -> bool:
    return True


def _mark_as_shared(storage: Any) -> None:
    """Or `share_memory_()` would move it away from the processes that it is shared with."""
    storage.is_shared, storage.share_memory_ = _yes, weakref.ref(storage)


def shared_on(memory: Any, offset: int, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, Any]:
    """A flat tensor on these bytes of shared memory, and its storage."""
    tensor = torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize, offset=offset)
    _mark_as_shared(storage := tensor.untyped_storage())
    return tensor, storage


def _sole_holders(tensor: torch.Tensor | None) -> list[torch.Tensor]:
    """The tensor and the one that it is a view of, if nothing else holds their storage."""
    if tensor is None or None in (_storage_use_count, _storage_address, _tensor_use_count):
        return []
    holders = [tensor] if tensor._base is None else [tensor, tensor._base]
    count = _storage_use_count(tensor.untyped_storage()._cdata)
    return holders if count == _holders_of_a_new_tensor()[1] + len(holders) - 1 else []


def can_move(storage: torch.UntypedStorage, holder: torch.Tensor | None) -> bool:
    """Older versions of torch cannot give a storage other memory, but only a tensor another
    storage. That takes all the tensors on it, of which `holder` is one."""
    if _swap_memory is not None:
        return True
    return holder is not None and not holder.is_inference() and bool(_sole_holders(holder))


def move(storage: Any, holder: torch.Tensor | None, memory: Any, offset: int) -> Any:
    """Moves a storage to this place in shared memory, and returns what its tensors are then on."""
    _, other = shared_on(memory, offset, storage.nbytes(), BYTE)
    other.copy_(storage)
    holders = _sole_holders(holder)
    if _swap_memory is None:
        for one in holders:
            one.data = tensor_on(
                other, one.dtype, int(one.storage_offset()), one.shape, one.stride()
            )
        return other
    # `.numpy()` fixes a storage's size. Torch frees the old memory under such an array.
    may_be_viewed = not (holders or storage.resizable())
    _swap_memory(storage, other)
    _mark_as_shared(storage)
    if may_be_viewed:
        vars(storage).setdefault("_ringloader_old_memory", []).append(other)
    return storage


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def divert(obj: object, protocol: int, keep_shared: bool) -> Any:
    """A reduction that turns the CPU memory in `obj` into plain tensors, or NotImplemented."""
    if type(obj) is torch.UntypedStorage:
        if obj.device.type != "cpu":
            return NotImplemented
        if keep_shared and is_shared_by_torch(obj):
            return _reduce_shared(obj)
        return _storage_of, (tensor_on(obj, torch.uint8, 0, [obj.nbytes()], [1]),)
    if type(obj) is torch.storage.TypedStorage:
        return torch.multiprocessing.reductions.reduce_typed_storage(obj)
    if type(obj) is torch.Tensor:
        if obj.is_conj() or obj.is_neg():
            return _same, (obj.resolve_conj().resolve_neg(),)
    elif isinstance(obj, torch.Tensor) and obj.is_cpu:
        return _divert_subclass(obj, protocol)
    return NotImplemented


def _divert_subclass(tensor: torch.Tensor, protocol: int) -> Any:
    """Has a subclass pickle a plain view in place of its storage, so that it can be compacted."""
    reduction = tensor.__reduce_ex__(protocol)
    if reduction[0] is not _rebuild_from_type:
        return NotImplemented
    rebuild, subclass, arguments, state = reduction[1]
    if rebuild not in _rebuild_tensor:
        return reduction
    return reduction[0], (_same, subclass, (rebuild(*arguments),), state), *reduction[2:]


def default_store() -> Any:
    """The key-value store of the default process group."""
    return _required("torch.distributed.distributed_c10d:_get_default_store")()
