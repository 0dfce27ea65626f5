"""The workers of one iterator, as the supervisor's launcher."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _core
from .main import AheadWatch, Job, Setup
from .process import WorkerProcess
from .reaper import reaper

if TYPE_CHECKING:
    from .receiver import JobSource


class WorkerGroup:
    """Forked workers. They see the program as it is when they start, so none is used again."""

    def __init__(self, job: Job, job_setup: Any, context: Any, owner: object) -> None:
        """`job_setup` goes to `Job.start`, and `owner` stands for the loader."""
        self.processes: dict[int, WorkerProcess] = {}
        self.make_watch: Callable[[int, _core.Worker], AheadWatch] | None = None
        self._job = job
        self._job_setup = job_setup
        self._context = context
        self._owner = owner
        self._has_started = False

    def launch(self, index: int) -> _core.Worker:
        process = self.processes[index] = self._get_process(index)
        return process.worker

    def setup(self, index: int, handed_over: Any) -> Setup:
        if not self._has_started:
            self._prepare()
            self._has_started = True
        process = self.processes[index]
        watch = self.make_watch(index, process.worker) if self.make_watch else None
        return self._job_setup, handed_over, self._job_source(process), watch

    def reap(self, index: int) -> int:
        return self.processes[index].exit_code()

    def is_out_of_date(self) -> bool:
        """Whether the workers have lost touch with memory that should be shared."""
        return False

    def end_epoch(self) -> None:
        """The loop has asked past the last batch."""

    def _get_process(self, index: int) -> WorkerProcess:
        return WorkerProcess(self._context, self._owner, self._job)

    def _prepare(self) -> None:
        """The last iterator's workers have gone on exiting. Only after that does user code run."""
        reaper().join_stopping()

    def _job_source(self, process: Any) -> "JobSource | None":
        return None
