"""What the classes that wrap a dataset have in common."""

import sys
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


def loads_in_batches(dataset: object) -> bool:
    """Whether the dataset has a `__getitems__`, and no subclass has replaced only `__getitem__`."""
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind):
            return callable(dataset.__getitems__)  # type: ignore[attr-defined]
        if "__getitem__" in vars(kind):
            break
    return False
