"""What the classes that wrap a dataset have in common."""

import copy
import sys
from collections.abc import Callable, Hashable, MutableMapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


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
    result = transform(_part_of(sample, field))
    if not isinstance(sample, tuple):
        sample = copy.copy(sample)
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


def loads_in_batches(dataset: object) -> bool:
    """Whether the dataset has a `__getitems__`, and no subclass has replaced only `__getitem__`."""
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind):
            return callable(dataset.__getitems__)  # type: ignore[attr-defined]
        if "__getitem__" in vars(kind):
            break
    return False
