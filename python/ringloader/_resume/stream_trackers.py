"""The trackers of iterable datasets."""

from collections.abc import Callable, Sequence
from typing import Any

from .._job.job import TorchJob
from .cursors import StreamCursor
from .jobs import Answer, StreamJob, read_note
from .restore import Resumption
from .state import Mark, Position
from .trackers import Place, Tracker


class StreamTracker(Tracker):
    """For an iterable dataset that workers read, each with a cursor of its own."""

    def job(self, job: TorchJob) -> TorchJob:
        is_foreign = self._resume is not None and self._resume.is_foreign
        return StreamJob(
            **vars(job),
            batch_size=self._size,
            restore_point_every=self._every,
            is_foreign=is_foreign,
        )

    def _resume_epoch(self, resume: Resumption) -> Sequence[Mark]:
        return [resume.stream_mark(mark, in_worker=True) for mark in resume.state.position.streams]

    def await_workers(self, answers: Callable[[], list[Answer | None]]) -> list[Answer | None]:
        notes, given = self.place.reports, super().await_workers(answers)
        for answer, note in zip(given, notes, strict=False):
            if self._resume is not None and answer is not None and answer.differs:
                self._resume.report_stream(read_note(note))
        return given

    def _describe(self, position: Position, place: Place, ask: bool) -> Position:
        marks = tuple(Mark() if note is None else read_note(note) for note in place.reports)
        return position._replace(next_worker=place.next_worker, streams=marks)


class LocalStreamTracker(Tracker):
    """For an iterable dataset that the loop's own process reads."""

    _cursor: StreamCursor

    def job(self, job: TorchJob) -> TorchJob:
        self._cursor = StreamCursor(job, self._generators, self._size, self._every)
        self._cursor.is_after_break = self._is_after_break
        return job

    def stream(self) -> Any:
        return self._cursor

    def _resume_epoch(self, resume: Resumption) -> Sequence[object]:
        resume.local_stream(self._cursor)
        return ()

    def _begin(self) -> None:
        if not self._cursor.mark.begun:
            self._generators.run(self._cursor.start)
        self._end_load()

    def _begin_load(self) -> None:
        if not self._cursor.ended:
            self._cursor.begin_step()

    def _end_load(self) -> None:
        self._cursor.end_step()
        self._reports = (self._cursor.mark,)

    def _describe(self, position: Position, place: Place, ask: bool) -> Position:
        return position._replace(streams=(self._cursor.described(place.reports[0], ask),))
