"""What a loader's samplers tell of themselves."""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset

_WRAPPED = ("batch_sampler", "sampler", "_sampler")


class SamplerChain:
    """A sampler, and those that it wraps, outermost first."""

    def __init__(self, outermost: Any) -> None:
        self.samplers = found = [outermost]
        for outer in found:  # It grows on the way.
            for inner in (getattr(outer, name, None) for name in _WRAPPED):
                if inner is not None and not any(inner is old for old in found):
                    found.append(inner)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.samplers)

    def having(self, name: str) -> list[Any]:
        """The samplers in which this attribute is an int."""
        return [one for one in self if type(getattr(one, name, None)) is int]

    def number(self, name: str) -> int | None:
        """The outermost int of this name, such as `epoch` or `num_replicas`."""
        return next((getattr(one, name) for one in self.having(name)), None)

    @property
    def with_epoch(self) -> list[Any]:
        return [one for one in self.having("epoch") if hasattr(one, "set_epoch")]

    @property
    def with_rank(self) -> list[Any]:
        return [one for one in self.having("rank") if one.rank >= 0]

    def set_epoch(self, epoch: int) -> None:
        for sampler in self:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def attributes(self) -> list[Any]:
        return [value for one in self for value in getattr(one, "__dict__", {}).values()]

    def copy_with(self, companion: Any, dataset: object) -> tuple[Any, Any]:
        """Deep copies of the outermost sampler and of something that it may refer to, such as the
        loader's generator. `dataset`, and the samplers' own datasets, are not copied."""
        data = [dataset, *(one for one in self.attributes() if isinstance(one, Dataset))]
        return copy.deepcopy((self.samplers[0], companion), {id(one): one for one in data})
