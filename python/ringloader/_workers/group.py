"""The workers of one iterator."""

from typing import Any

from .main import Job
from .process import Hand, staff


class Crew:
    """Forked workers. They see the program as it is when they start, so none is used again."""

    def __init__(self, job: Job, context: Any, employer: object) -> None:
        self.hands: list[Hand] = []
        self._job = job
        self._context = context
        self._employer = employer

    def hire(self, setups: list[Any]) -> None:
        """Starts one worker for each of `setups`, which are arguments for `Job.start`."""
        for index, setup in enumerate(setups):
            if index == len(self.hands):
                self.hands.append(self._recruit())
            # The last iterator's workers have gone on exiting. Only now does user code run.
            staff().see_off()
            self._brief(index, setup)

    def replace(self, index: int, setup: Any) -> Hand:
        """Starts a new process in the place of one that is dead."""
        self.hands[index] = self._recruit()
        self._brief(index, setup)
        return self.hands[index]

    def catch_up(self) -> bool:
        """Sends the parent's in-place edits of tensors. False if the job has to be sent anew."""
        return True

    def release(self, keep: bool) -> None:
        """Lets the workers go, without waiting. With `keep`, they may serve a later iterator."""
        staff().dismiss(self.hands)
        self.hands = []

    def _recruit(self) -> Hand:
        return Hand(self._context, self._job)

    def _brief(self, index: int, setup: Any, delivery: tuple[Any, ...] | None = None) -> None:
        hand = self.hands[index]
        hand.employ(self._employer)
        hand.worker.control(("start", index, setup, delivery))
