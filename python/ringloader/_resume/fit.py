"""What a state and a loader must agree on, and the errors that say where they do not."""

from collections.abc import Sized
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from .. import _torch
from .._inspect import launcher
from .._inspect.objects import Part, walk
from .._inspect.samplers import SamplerChain
from .._signals import IgnoringErrors
from .checksum import digest
from .other_rank import rank_of
from .remainder import has_remainder
from .requests import keys_per_batch, source_of
from .source import hugging_face_streams, is_plain_data, offers_state
from .state import ResumeState, Scope, damaged, incomplete, misfit

_SIZES = ("num_replicas", "batch_size", "batch_sampler.batch_size")


def _plain(number: Any) -> int | None:
    """NumPy's integers would keep a state from being JSON."""
    return int(number) if hasattr(number, "__index__") else None


def shape_of(loader: Any, workers: int) -> dict[str, Any]:
    dataset, outer = loader.dataset, _torch.index_sampler(loader)
    shape = {"batch_size": _plain(loader.batch_size), "drop_last": loader.drop_last}
    if isinstance(dataset, IterableDataset):
        return {"dataset": "iterable", "num_workers": workers, **shape}
    replicas = (getattr(one, "num_replicas", None) for one in SamplerChain(outer))
    return {
        "dataset": "map-style",
        "len(dataset)": len(dataset) if isinstance(dataset, Sized) else None,
        "sampler": type(outer if loader.batch_size is None else loader.sampler).__name__,
        "num_replicas": _plain(next((one for one in replicas if one is not None), None)),
        "seed_per_batch": loader.seed_per_batch,
        **shape,
        "batch_sampler.batch_size": _plain(getattr(loader.batch_sampler, "batch_size", None)),
        "num_workers": workers if offers_state(dataset) else None,
    }


def saved_sizes(saved: dict[str, Any], shape: dict[str, Any], outer: Any) -> tuple[int, int] | None:
    """The saved run's number of ranks and keys for each batch, unless they are the loader's."""
    if all(saved.get(name) == shape.get(name) for name in _SIZES):
        return None
    unbatched = 1 if shape["batch_sampler.batch_size"] else keys_per_batch(outer)
    size = saved["batch_size"] or saved["batch_sampler.batch_size"] or unbatched
    return saved["num_replicas"] or 1, size


def _ranks_of_stream(dataset: Any, world_size: int) -> int:
    """The number that the stream itself was given counts first, as ranks may share a shard."""
    chain = SamplerChain(dataset)
    own = chain.number("num_replicas") or chain.number("world_size")
    splits = (getattr(one, "_distributed", None) for one in hugging_face_streams(dataset))
    return own or next((int(one.world_size) for one in splits if one), world_size)


def _holds_no_dataset(part: Part) -> bool:
    is_indexed = hasattr(type(part.value), "__getitem__")
    return part.is_global or not is_indexed or is_plain_data(part.value)


def _split_of(dataset: Any) -> int | None:
    """A checksum of the indices of each `Subset`, and each selection from a Hugging Face dataset,
    in a map-style dataset. No path counts, so the data may move."""
    checksums = []
    for part in walk(dataset, ignore=_holds_no_dataset):
        value = part.value
        is_selection = type(value).__module__ == "datasets.arrow_dataset"
        if issubclass(type(value), Subset) or is_selection:
            with IgnoringErrors():  # Keys that are no numbers may be paths.
                keys = np.asarray(value._indices.column(0) if is_selection else value.indices)
                checksums += [digest(keys.astype(np.int64))] if keys.dtype.kind in "iu" else []
    return digest(checksums) if checksums else None


def scope_of(dataset: Any, world_size: int) -> Scope:
    if isinstance(dataset, IterableDataset):
        return Scope(ranks=_ranks_of_stream(dataset, world_size))
    return Scope(split=None if offers_state(dataset) else _split_of(dataset))  # It may set its own.


def check_fit(state: ResumeState, loader: Any, shape: dict[str, Any], workers: int) -> None:
    saved, dataset, outer = state.shape, loader.dataset, _torch.index_sampler(loader)
    is_stream = shape["dataset"] == "iterable"
    may_resize = not is_stream and has_remainder(source_of(outer))
    for name, value in shape.items():
        if name not in saved:
            raise incomplete(f"shape.{name}")
        old = saved[name]
        # A size may change, but a job cannot begin or cease to have a sampler that knows ranks.
        is_count = type(old) is int and old > 0
        is_valid = is_count and value if name == "num_replicas" else is_count or old is None
        is_free = may_resize and name in _SIZES and is_valid
        if old != value and not is_free:
            raise misfit(f"it was saved with {name}={old!r}, and the loader has {name}={value!r}")
    if state.scope.skipped and not may_resize:
        raise misfit("it is from an epoch whose sizes changed, which needs torch's own sampler")
    ranks, split, _ = scope_of(dataset, launcher.world_size())
    if state.scope.ranks not in (None, ranks):
        raise misfit(
            f"it was saved by a job of {state.scope.ranks} ranks, and the world size is now "
            f"{ranks}. A stream's position counts within one rank's shard, so it can resume only "
            "on the same number of ranks"
        )
    # Ranks that no sampler shares a dataset among may each have a split of their own.
    is_same_data = shape.get("num_replicas") or state.rank in (None, rank_of(outer, dataset))
    if is_same_data and None not in (split, state.scope.split) and split != state.scope.split:
        raise misfit(
            "the dataset is a Subset of other indices than when it was saved, as when "
            "random_split() draws a new split in each run. Give that a seeded generator"
        )
    sizes = saved_sizes(saved, shape, outer)
    _check_position(state, is_stream, max(workers, 1), sizes[1] if sizes else keys_per_batch(outer))


def _check_position(state: ResumeState, is_stream: bool, processes: int, size: int) -> None:
    """Refuses fields that contradict each other."""
    position = state.position
    marks = {f"position.streams[{index}]": mark for index, mark in enumerate(position.streams)}
    cursor, _, pending = position.sampler
    for path, mark in {"position.sampler.cursor": cursor, **marks}.items():
        if any(point.count > max(mark.count, 1) for point in mark.snapshots):
            raise damaged(f"{path}.count", "is less than that of its snapshot")
    # One batch more, since an interrupt can cost the loop a batch that had been drawn.
    if cursor.count - cursor.errors > (position.batches + len(pending) + 1) * size:
        raise damaged("position.sampler.cursor.count", "is more than position.batches accounts for")
    is_whole = cursor.begun and not (cursor.ended or state.scope.skipped)
    if is_whole and position.batches > cursor.count:
        raise damaged("position.batches", "is more than position.sampler.cursor.count allows")
    if position.started and len(position.streams) != (processes if is_stream else 0):
        raise damaged("position.streams", "should have one entry for each stream")
    if position.started and len(position.datasets) not in (0, processes):
        raise damaged("position.datasets", "should have one entry for each worker")
    if is_stream and position.next_worker > processes:
        raise damaged("position.next_worker", "names no worker")
