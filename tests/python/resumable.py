"""Datasets and samplers, written in each of the ways that users write them for resuming."""

import dataclasses
import io
import json
import random

import numpy as np
import torch
from torch.utils.data import BatchSampler, IterableDataset, get_worker_info

import ringloader
from support import ours

LENGTH = 7


def stateful(dataset, **options):
    return ours(dataset, kind=ringloader.StatefulDataLoader, **options)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def through_json(state):
    return json.loads(json.dumps(state))


def resumed(make, state):
    loader = make()
    loader.load_state_dict(through_a_file(state))
    return loader


def share():
    """The samples of this worker. Each has another number of them."""
    worker = get_worker_info().id if get_worker_info() else 0
    return list(range(100 * worker, 100 * worker + LENGTH - 3 * worker))


def noise():
    return random.getrandbits(30) ^ int(np.random.randint(2**30)) ^ int(torch.randint(2**30, ()))


class KeepsItsAttributes:
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


# Each of these serves as a sampler, and through `as_stream` as an iterable dataset.


class Plain:
    def __iter__(self):
        yield from share()


class EagerShuffle:
    def __iter__(self):
        return iter(np.random.permutation(share()).tolist())


class Urn:
    """It draws as it goes."""

    def __iter__(self):
        left = share()
        while left:
            yield left.pop(random.randrange(len(left)))


class Rewinding(KeepsItsAttributes):
    """Its position goes back to 0 at the end of a pass."""

    def __init__(self):
        self.at = self.passes = 0

    def __iter__(self):
        items = share()
        while self.at < len(items):
            self.at += 1
            yield items[(self.at + self.passes) % len(items)]
        self.at, self.passes = 0, self.passes + 1


class RewindsOnFirstUse:
    at = start = 0

    def order(self):
        return share()

    def __iter__(self):
        self.at, self.start = self.start, 0
        for item in self.order()[self.at :]:
            self.at += 1
            yield item

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class ShufflesThenSkips(RewindsOnFirstUse):
    """Its state is only a position, in an order that a global generator gives."""

    def order(self):
        items = share()
        return [items[index] for index in torch.randperm(len(items)).tolist()]


class UrnWithState(KeepsItsAttributes):
    """It draws as it goes, from a generator that its state leaves out."""

    def __init__(self):
        self.left = None

    def __iter__(self):
        self.left = share() if self.left is None else self.left
        while self.left:
            yield self.left.pop(random.randrange(len(self.left)))
        self.left = None


class KeepsTheGlobalGenerator(UrnWithState):
    def state_dict(self):
        return {"left": self.left, "random": random.getstate()[1]}

    def load_state_dict(self, state):
        self.left = state["left"]
        random.setstate((3, tuple(state["random"]), None))


class OwnIterator(KeepsItsAttributes):
    def __iter__(self):
        self.left = share()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class Countdown(OwnIterator):
    def __init__(self):
        self.left = share()

    def __iter__(self):
        return self


class IteratorWithState:
    def __iter__(self):
        return Countdown()


SOURCES = [
    Plain,
    EagerShuffle,
    Urn,
    Rewinding,
    RewindsOnFirstUse,
    ShufflesThenSkips,
    UrnWithState,
    KeepsTheGlobalGenerator,
    OwnIterator,
    IteratorWithState,
]
_STREAMS = {kind: type(f"{kind.__name__}Stream", (kind, IterableDataset), {}) for kind in SOURCES}
globals().update({kind.__name__: kind for kind in _STREAMS.values()})  # So that they pickle.


def as_stream(kind):
    return _STREAMS[kind]()


class InheritedBatches(BatchSampler):
    pass


class Buckets(BatchSampler):
    """It takes keys from its sampler long before it gives them."""

    def __iter__(self):
        keys = sorted(self.sampler, key=lambda key: key % 2)
        return (keys[at : at + self.batch_size] for at in range(0, len(keys), self.batch_size))


@dataclasses.dataclass(frozen=True)
class Crop:
    index: int


KEYS = {
    "str": str,
    "tuple": lambda index: (index, 224),
    "numpy": np.int64,
    "array": lambda index: np.array([index, 1]),
    "tensor": torch.tensor,
    "object": Crop,
}


class Keyed(Rewinding):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def __iter__(self):
        return map(KEYS[self.key], super().__iter__())


class Echo:
    """A map-style dataset whose sample shows its key, and the key's type."""

    def __len__(self):
        return LENGTH

    def __getitem__(self, key):
        return repr(key)


class Augments(Echo):
    def __getitem__(self, key):
        return repr(key), noise()


class CountsItsCalls(Echo, KeepsItsAttributes):
    def __init__(self):
        self.calls = 0

    def __getitem__(self, key):
        self.calls += 1
        return repr(key), self.calls


def collate_with_noise(samples):
    return samples, noise()
