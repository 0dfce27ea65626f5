"""The jobs of a StatefulDataLoader's workers. Each reports where its dataset stands: as an epoch
begins, and then in a note with each outcome."""

import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._job.job import EpochArgument, TorchJob
from .._job.stream import StreamReader
from .cursors import StreamCursor
from .generators import LoaderGenerators, changed
from .replay import Match
from .search import replay_of
from .source import forget_loaded_state, load_states, states_of
from .state import unpickled

_INDEX_BYTES = 4


class Answer(NamedTuple):
    note: bytes
    differs: bool = False  # A replay read other samples than were read before.


def write_note(worker: int, position: object) -> bytes:
    return worker.to_bytes(_INDEX_BYTES, "little") + pickle.dumps(position, pickle.HIGHEST_PROTOCOL)


def author_of(note: bytes) -> int:
    return int.from_bytes(note[:_INDEX_BYTES], "little")


def read_note(note: bytes) -> Any:
    return pickle.loads(note[_INDEX_BYTES:])


@dataclass(eq=False)
class StatefulDatasetJob(TorchJob):
    """For a map-style dataset that has `state_dict()`."""

    def begin_epoch(self, argument: EpochArgument) -> Answer:
        super().begin_epoch(argument)
        if argument["resume"] is not None:
            load_states([self.dataset], unpickled(read_note(argument["resume"])))
        return Answer(self.note())

    def note(self) -> bytes:
        return write_note(self._index, states_of(self.dataset))


@dataclass(eq=False)
class StreamJob(TorchJob):
    """For an iterable dataset."""

    batch_size: int = 1
    restore_point_every: int = 1
    is_foreign: bool = False  # Whether a state that it resumes from is another rank's.
    _drawn: frozenset[str] = frozenset()  # The generators that no longer follow from the seed.
    _has_resumed = False

    def take_over(self, state: dict[str, Any]) -> None:
        seeded = LoaderGenerators().capture()
        super().take_over(state)
        self._drawn = frozenset(changed(seeded, LoaderGenerators().capture()))

    def begin_epoch(self, argument: EpochArgument) -> Answer:
        self._match = Match.UNCHECKED
        super().begin_epoch(argument)
        return Answer(self.note(), self._match is Match.DIFFERENT)

    def _open_stream(self, argument: EpochArgument) -> StreamReader:
        if (previous := vars(self).get("_cursor")) is not None:
            self._drawn = frozenset(previous.drawn)
        if self._has_resumed:
            forget_loaded_state(self.dataset)
        cursor = StreamCursor(self, LoaderGenerators(), self.batch_size, self.restore_point_every)
        self._cursor, cursor.in_worker = cursor, True
        cursor.drawn |= self._drawn
        self._has_resumed = argument["resume"] is not None
        if self._has_resumed:
            self._match = replay_of(cursor, read_note(argument["resume"]), self.is_foreign).run()
        if not cursor.mark.begun:
            cursor.is_after_break = previous is not None and previous.is_unfinished
            cursor.start()
            if cursor.is_after_break and cursor.mark.snapshots:
                cursor.note_first_item()
        return StreamReader(cursor, self.batched, self.drop_last)

    def _load_next(self, request: Any) -> Any:
        if not self._cursor.ended:
            self._cursor.begin_step()
        return super()._load_next(request)

    def note(self) -> bytes:
        self._cursor.end_step()
        return write_note(self._index, self._cursor.mark)

    def stop(self) -> None:
        vars(self).pop("_cursor", None)
        super().stop()
