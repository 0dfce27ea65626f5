"""The rest of an epoch, for a job with another number of ranks or another batch size.

All ranks of a `DistributedSampler` deal out one order in turn, so after any step they have given
exactly its first samples. The new job deals out the others.
"""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from .._inspect.samplers import SamplerChain
from .cursors import is_stock
from .source import offers_state


def is_distributed(sampler: Any) -> bool:
    """Whether it gives what torch's own `DistributedSampler` gives."""
    is_torchs = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    return is_torchs and sampler.num_samples == len(Remainder(sampler, 0))


def has_remainder(sampler: Any) -> bool:
    """Whether its order is the same for any batch size, and a count is its whole position."""
    is_single = is_stock(sampler) and not isinstance(sampler, DistributedSampler)
    is_single &= len(SamplerChain(sampler).samplers) == 1
    return (is_single or is_distributed(sampler)) and not offers_state(sampler)


class Remainder:
    """A sampler's keys after the first `skipped` of all ranks. `share` is a rank and a number of
    ranks, where a `DistributedSampler` is not to use its own."""

    def __init__(self, sampler: Any, skipped: int, share: tuple[int, int] | None = None) -> None:
        self.sampler, self._skipped = sampler, skipped
        is_shared = isinstance(sampler, DistributedSampler)
        self._share = (share or (sampler.rank, sampler.num_replicas)) if is_shared else None

    def __len__(self) -> int:
        if self._share is None:
            return max(len(self.sampler) - self._skipped, 0)
        each, extra = divmod(max(len(self.sampler.dataset) - self._skipped, 0), self._share[1])
        return each + (extra > 0 and not self.sampler.drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self._share is None:
            keys = iter(self.sampler)
            collections.deque(itertools.islice(keys, self._skipped), maxlen=0)
            return keys  # type: ignore[no-any-return]
        whole = copy.copy(self.sampler)
        whole.rank, whole.num_replicas = 0, 1
        whole.num_samples = whole.total_size = len(whole.dataset)
        rank, ranks = self._share
        padded = itertools.cycle(list(whole))  # Torch too pads with the order's first samples.
        end = self._skipped + len(self) * ranks
        return itertools.islice(padded, self._skipped + rank, end, ranks)
