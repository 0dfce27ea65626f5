"""Tells whether kept workers still hold what new ones would get."""

from types import SimpleNamespace
from typing import Any

from .._inspect.layout import memory_of
from .._inspect.objects import Comparison, Kind, Part, Snapshot


class Held:
    """A loader's job as it is now. Workers see writes to shared memory and through proxies, so for
    those it matters only which ones the job holds."""

    def __init__(self, loader: Any) -> None:
        self._shared: list[Any] = []  # Held, so that no other memory gets their addresses.
        self._places: dict[str, list[object]] = {}
        names = ("dataset", "collate_fn", "worker_init_fn")
        job = SimpleNamespace(**{name: getattr(loader, name) for name in names})
        self._snapshot = Snapshot(job, "loader", self._note_if_shared)
        for part in self._snapshot.proxies:
            self._snapshot.unread.pop(part.pattern, None)
            self._note(part, id(part.value))

    def _note(self, part: Part, place: object) -> None:
        self._shared.append(part.value)
        self._places.setdefault(part.pattern, []).append(place)

    def _note_if_shared(self, part: Part) -> bool:
        if is_shared := part.kind is Kind.SHARED_MEMORY:
            memory = memory_of(part.value)
            self._note(part, memory and memory._replace(edits=None))
        return is_shared

    def compare(self, later: "Held") -> Comparison:
        changed, unread = self._snapshot.compare(later._snapshot)
        moved = [name for name, places in later._places.items() if places != self._places.get(name)]
        return Comparison(changed + moved, unread)
