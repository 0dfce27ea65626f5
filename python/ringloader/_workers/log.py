"""Records that one worker writes, and that its parent can read at any time without asking."""

import io
import pickle
from typing import Any

from .. import _core

_HEADER = 8  # The length of the records so far.
_FULL = -1


class WorkerLog:
    def __init__(self, segment: _core.Segment) -> None:
        memory = memoryview(segment.map(writable=True))
        self._length, self._records = memory[:_HEADER].cast("q"), memory[_HEADER:]

    def clear(self) -> None:
        self._length[0] = 0

    def append(self, record: object) -> None:
        data, start = pickle.dumps(record), self._length[0]
        if start == _FULL or start + len(data) > len(self._records):
            self._length[0] = _FULL
        else:
            self._records[start : start + len(data)] = data
            self._length[0] = start + len(data)

    def read(self) -> list[Any] | None:
        """None if records have been lost."""
        if (length := self._length[0]) == _FULL:
            return None
        file, records = io.BytesIO(self._records[:length]), []
        try:
            while file.tell() < length:
                records.append(pickle.load(file))
        except (pickle.UnpicklingError, EOFError, ValueError):  # It has been cleared meanwhile.
            return None
        return records
