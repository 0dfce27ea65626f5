"""Notes which attributes a worker's copy of the dataset changes by itself."""

from typing import Any

from .._inspect.objects import Part, Snapshot

Hashes = dict[str, bytes]


def outline(dataset: object, empty: dict[str, Any] | None = None) -> Snapshot:
    """A quick snapshot of the dataset's attributes. Its empty lists and dicts go into `empty`."""

    def ignore(part: Part) -> bool:
        value, owner = part.value, part.parent
        if empty is not None and (type(value) is list or type(value) is dict) and not value:
            empty[part.pattern] = value
        # A transform's private flag is its last draw, which a worker's copy may keep by chance.
        if type(value) is bool and owner is not None and callable(owner.value):
            return part.pattern.rpartition(".")[2].startswith("_")
        return part.is_global

    return Snapshot(dataset, ignore=ignore, quick=True)


class Watcher:
    def begin(self, dataset: object) -> None:
        self._dataset = dataset
        # One that is replaced for each sample may be empty again whenever it is looked at.
        self._empty: dict[str, Any] = {}
        self._unchanged = outline(dataset, self._empty).hashes
        self._batches = 0

    def count_batch(self) -> None:
        """An attribute may come back to its first value, so this looks often at first."""
        self._batches += 1
        if self._batches > 1 and self._batches.bit_count() == 1:
            self._look()

    def _look(self) -> None:
        empty: dict[str, Any] = {}
        now = outline(self._dataset, empty).hashes
        self._unchanged = {
            path: digest
            for path, digest in self._unchanged.items()
            if now.get(path) == digest and empty.get(path) is self._empty.get(path)
        }

    def compare(self, hashes: Hashes) -> dict[str, bool]:
        """For each of those attributes that this copy has left alone, whether its hash differs."""
        self._look()
        return {
            path: self._unchanged[path] != hashes[path]
            for path in hashes
            if path in self._unchanged
        }
