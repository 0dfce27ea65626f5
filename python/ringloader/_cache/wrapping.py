"""What the classes that wrap a dataset have in common."""

import contextlib
import contextvars
import copy
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._containers import editable_copy
from .._stock import is_subset, under_subsets

T_co = TypeVar("T_co", covariant=True)

first_error_ends_batch = contextvars.ContextVar("first_error_ends_batch", default=False)

_FORWARDING_DEPTH = 3  # A `__getattr__` may go through helpers.
_OTHER_TRANSFORM = (
    "Setting `transform` on this {0} would not do what it does on the {1} inside. To set that one, "
    "use `.dataset.transform`. For a transform of the picture alone, such as timm's, leave the "
    "{1}'s None and wrap it as {0}(dataset, field=0). For one of the whole sample, wrap it as "
    "{0}(dataset, transform)."
)


def _dataset_base() -> Any:
    try:
        from torch.utils.data import Dataset
    except ImportError:
        return Generic
    return Dataset


# Torch's class, so that `isinstance` and `+` work. Nothing else here needs torch.
if TYPE_CHECKING:
    from torch.utils.data import Dataset as Dataset
else:
    Dataset = _dataset_base()


def check_dataset(wrapper: str, dataset: object, *methods: str) -> None:
    kind = type(dataset)
    stream = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())
    if isinstance(dataset, stream) or not all(hasattr(kind, method) for method in methods):
        raise TypeError(
            f"{wrapper} needs a map-style dataset, with {' and '.join(methods)}, and cannot wrap "
            f"a stream: it was given a {kind.__name__}"
        )


def check_transform(wrapper: str, transform: object) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(f"{wrapper}'s transform must be callable or None, not {transform!r}")


def check_field(wrapper: str, field: object) -> None:
    if isinstance(field, (bool, slice)) or not isinstance(field, Hashable):
        raise TypeError(f"{wrapper}'s field must be an index, a key or None, not {field!r}")


def apply_to_field(transform: Callable[[Any], Any] | None, sample: Any, field: Any) -> Any:
    """The sample after `transform`, which gets all of it or only `sample[field]`. The result is a
    new container of the same class, since the sample may be the dataset's own."""
    if transform is None:
        return sample
    if field is None:
        return transform(sample)
    if sample is None:  # That is how a dataset says that a load has failed.
        return None
    result = transform(_part_of(sample, field))
    if not isinstance(sample, tuple):
        sample = editable_copy(sample)
        sample[field] = result
        return sample
    parts = list(sample)
    parts[field] = result
    return getattr(type(sample), "_make", type(sample))(parts)


def _part_of(sample: Any, field: Any) -> Any:
    if not isinstance(sample, (tuple, list, MutableMapping)):
        kind = type(sample).__name__
        raise TypeError(
            f"field={field!r} needs samples that are tuples, lists or dicts, not {kind}"
        )
    try:
        return sample[field]
    except (LookupError, TypeError) as error:
        # An IndexError would end a `for` loop over the dataset in silence.
        has = f"the keys {list(sample)}" if hasattr(sample, "keys") else f"{len(sample)} parts"
        raise ValueError(f"field={field!r} is not in the sample, which has {has}") from error


def _is_unreplaced(dataset: object, *methods: str) -> bool:
    """Whether its class has one of these, and no subclass has replaced only `__getitem__`."""
    for kind in type(dataset).__mro__:
        if not vars(kind).keys().isdisjoint(methods):
            return True
        if "__getitem__" in vars(kind):
            break
    return False


class Failed:
    """What stands in the place of a sample whose load has raised."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    """Whoever takes the `Failed` has to tell a signal handler's exception from a bad sample."""
    try:
        return function(argument)
    except Exception as error:
        return Failed(error)


def fails_singly(dataset: Any) -> bool:
    """Whether `outcomes` can load a batch of it, in which a sample that raises costs no other."""
    dataset = under_subsets(dataset)
    method = getattr(dataset, "__getitems__", None)
    return isinstance(dataset, Wrapper) and method == MethodType(Wrapper.__getitems__, dataset)


def wrappers_above_threads(dataset: Any) -> int | None:
    """How many of our wrappers lie above a ThreadedDataset, or None if there is none. With 0, each
    key goes to a thread at its own place in the batch."""
    for count in itertools.count():
        if not issubclass(type(dataset := under_subsets(dataset)), Wrapper):
            break
        if "_pool" in vars(dataset):
            return count
        dataset = dataset.dataset
    return None


def outcomes(dataset: Any, keys: list[Any]) -> Iterator[Any]:
    """For each key in order, its sample or a `Failed`."""
    while is_subset(dataset):
        dataset, keys = dataset.dataset, [dataset.indices[key] for key in keys]
    if _is_unreplaced(dataset, "_outcomes"):
        return iter(dataset._outcomes(keys))
    return (attempt(dataset.__getitem__, key) for key in keys)  # A subclass's steps must run.


def _asks_a_proxy(frame: FrameType) -> bool:
    """A proxy that is written in C, as wrapt's is, has no frame. So torch's own has to tell."""
    if not frame.f_globals.get("__name__", "").startswith("torch.utils.data."):
        return False
    variables = frame.f_locals
    asked = variables.get("dataset", getattr(variables.get("self"), "dataset", None))
    return isinstance(asked, Wrapper) and not issubclass(type(asked), Wrapper)


class _NotForwarded:
    """A method that a `__getattr__` does not find. A wrapper that passed `__getitems__` on would
    have its own `__getitem__` skipped, by any loader."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self._method
        frame: FrameType | None = sys._getframe(1)
        if frame is not None and _asks_a_proxy(frame):
            raise AttributeError(self._method.__name__)
        for _ in range(_FORWARDING_DEPTH):
            if frame is not None and frame.f_code.co_name in ("__getattr__", "__getattribute__"):
                raise AttributeError(self._method.__name__)
            frame = frame and frame.f_back
        return MethodType(self._method, instance)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_method_of(instance: object, frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_argcount > 0 and frame.f_locals.get(code.co_varnames[0]) is instance


class Wrapper(Dataset[T_co]):
    """A dataset that stands in for the one inside it, whose attributes it passes on."""

    dataset: Any
    transform: Callable[[Any], T_co] | None
    field: Any = None  # For pickles from before there was one.
    _had_transform = False

    def _outcomes(self, keys: list[Any]) -> Iterator[Any]:
        """As `outcomes`. Each sample is transformed only when it is asked for."""
        raise NotImplementedError

    def _loads_one_by_one(self) -> bool:
        """Whether a batch is no more than `self[key]` for each key."""
        return False

    @_NotForwarded
    def __getitems__(self, indices: Iterable[Any]) -> list[T_co]:
        samples, before = [], first_error_ends_batch.set(True)
        try:
            for outcome in outcomes(self, list(indices)):
                if type(outcome) is Failed:
                    raise outcome.error
                samples.append(outcome)
        finally:
            first_error_ends_batch.reset(before)
        return samples

    def __getattr__(self, name: str) -> Any:
        # Pickling and copying look for special methods, also before there is a dataset.
        if name in ("dataset", "_dataset") or _is_special(name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __dir__(self) -> Iterable[str]:
        inner = (name for name in dir(self.dataset) if not name.startswith("_"))
        return {*super().__dir__(), *inner}

    def __setattr__(self, name: str, value: Any) -> None:
        """An attribute that the wrapper lacks is set on the dataset, which may look for it. A
        subclass's methods set their own."""
        if name == "transform" and name in vars(self):
            self._check_new_transform(value, sys._getframe(1))
        elif not (self._has_own(name) or _is_method_of(self, sys._getframe(1))):
            with contextlib.suppress(AttributeError):  # The dataset does not take it.
                return setattr(self.dataset, name, value)
        return super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name) if self._has_own(name) else delattr(self.dataset, name)

    def _has_own(self, name: str) -> bool:
        is_known = name in vars(self) or hasattr(type(self), name)
        return is_known or name in ("dataset", "_dataset") or _is_special(name)

    def __copy__(self) -> "Wrapper[T_co]":
        """The dataset is copied too, so that setting an attribute of one leaves the other alone."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other.dataset = copy.copy(self.dataset)
        return other

    def _check_new_transform(self, transform: Any, caller: FrameType) -> None:
        """Code that knows only the dataset means that one's transform, which gets only a part of
        a sample. Timm is such code, and so is any that has never given the wrapper a transform."""
        check_transform(type(self).__name__, transform)
        inner = self.dataset
        while isinstance(inner, Wrapper) and inner.transform is None:
            inner = inner.dataset
        is_own = self._had_transform or self.transform is not None or _is_method_of(self, caller)
        is_timm = caller.f_globals.get("__name__", "").startswith("timm.")
        if hasattr(inner, "transform") and not isinstance(inner, Wrapper):
            is_alike = inner.transform is None and (self.field is not None or transform is None)
            if not is_alike and (is_timm or not is_own):
                raise TypeError(_OTHER_TRANSFORM.format(type(self).__name__, type(inner).__name__))
        self._had_transform = is_own or transform is not None
