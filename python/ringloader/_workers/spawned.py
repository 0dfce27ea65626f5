"""Spawned workers, which take seconds to start and so are kept from one iterator to the next."""

import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .group import Crew
from .main import Job
from .process import GRACE_SECONDS, Hand, staff
from .snapshot import ImageSegment, Snapshot


def _lineage_of(job: Job) -> list[Callable[[], object]]:
    """Weak references to what may leave state in a worker's modules, such as a lazily opened file.
    A built-in container has no code to do so, and stands for all of its kind."""
    references: list[Callable[[], object]] = []
    for part in (job.dataset, job.worker_init_fn):
        is_inert = type(part) in (list, tuple, range, dict, type(None))
        try:
            references.append(weakref.ref(type(part) if is_inert else part))
        except TypeError:
            references.append(object)  # It gives a new object each time, which matches nothing.
    return references


class SpawnedHand(Hand):
    def __init__(self, context: Any, job: Job, inherited: Sequence[Any]) -> None:
        super().__init__(context, None, inherited)
        self.kind = context.Process
        self.lineage = _lineage_of(job)
        self.canvases: weakref.WeakValueDictionary[int, ImageSegment] = (
            weakref.WeakValueDictionary()
        )
        # Once one has died here, its id means nothing, and the worker only keeps it alive.
        self._places = {id(item): place for place, item in enumerate(inherited)}
        self._pid = os.getpid()
        me = weakref.ref(self)
        self._watches = [weakref.ref(item, lambda _: _outlived(me())) for item in inherited]
        self.outlived_heirloom = False

    def places_of(self, inherited: Sequence[Any]) -> list[int] | None:
        """Where in its arguments the worker has these. None if it lacks one."""
        try:
            return [self._places[id(item)] for item in inherited]
        except KeyError:
            return None

    def settle(self, seconds: float) -> bool:
        """Waits until the idle worker has dropped its last job, and notes what it has unmapped."""
        if not self.worker.await_idle(seconds):
            return False
        still_mapped = [] if self.worker.dead else self.worker.take_answer()
        for image_id, canvas in list(self.canvases.items()) if still_mapped is not None else ():
            if image_id not in still_mapped:
                canvas.readers.discard(self)
                del self.canvases[image_id]
        return not self.worker.dead


def _outlived(hand: SpawnedHand | None) -> None:
    if hand is not None and hand._pid == os.getpid():
        hand.outlived_heirloom = True
        staff().dismiss_idle([hand])


def _keeping_is_on() -> bool:
    return os.environ.get("RINGLOADER_RESTART_WORKERS", "") in ("", "0")


class SpawnedCrew(Crew):
    _largest = 0  # The most workers that any iterator has had.

    def __init__(self, job: Job, context: Any, employer: object, persistent: bool) -> None:
        super().__init__(job, context, employer)
        self._snapshot = Snapshot(job, watch=persistent)

    def hire(self, setups: list[Any]) -> None:
        SpawnedCrew._largest = max(SpawnedCrew._largest, len(setups))
        self._rehire(len(setups) if _keeping_is_on() else 0)
        while len(self.hands) < len(setups):
            self.hands.append(self._recruit())
        self._survey_idle()
        self._snapshot.write(self._employer)  # While the new processes start.
        super().hire(setups)

    def _survey_idle(self) -> None:
        for hand in staff().idle[:]:
            assert isinstance(hand, SpawnedHand)
            hand.settle(0)
            if hand.employer is None and hand.lineage[0]() is None:  # Nothing can hire it again.
                staff().dismiss_idle([hand])

    def _rehire(self, count: int) -> None:
        """Takes idle workers. One that is stuck in its last job is given up, as torch would."""
        deadline = time.monotonic() + GRACE_SECONDS
        # A loader gets its own workers back first, in their old order.
        for hand in sorted(staff().idle, key=lambda hand: hand.employer is not self._employer):
            if len(self.hands) == count:
                break
            if not (
                isinstance(hand, SpawnedHand) and self._suits(hand) and staff().claim_idle(hand)
            ):
                continue
            self.hands.append(hand)
            starting = not (hand.worker.joined or hand.worker.dead)
            if not (starting or hand.settle(deadline - time.monotonic())):
                staff().dismiss([self.hands.pop()])
                hand.worker.stop(0)

    def _suits(self, hand: SpawnedHand) -> bool:
        """What another dataset has left in a worker could pass for this one's samples."""
        related = hand.employer is self._employer or all(
            theirs() is ours()
            for theirs, ours in zip(hand.lineage, _lineage_of(self._job), strict=True)
        )
        has_heirlooms = hand.places_of(self._snapshot.inherited) is not None
        return related and has_heirlooms and hand.kind is self._context.Process

    def catch_up(self) -> bool:
        changed = self._snapshot.update()
        for hand in self.hands if changed else ():
            hand.worker.control(("catch_up", changed))
        return changed is not None

    def release(self, keep: bool) -> None:
        hands, self.hands = self.hands, []
        self._snapshot.recycle(self._employer)
        for hand in hands:
            assert isinstance(hand, SpawnedHand)
            if not (keep and _keeping_is_on()) or hand.outlived_heirloom or hand.worker.dead:
                staff().dismiss([hand])
                continue
            hand.worker.control(("release",))
            hand.worker.abandon()
            staff().idle.append(hand)
        # Enough for a training loader and a validation loader that cannot share workers.
        staff().dismiss_idle(staff().idle[: -2 * SpawnedCrew._largest])

    def _recruit(self) -> Hand:
        return SpawnedHand(self._context, self._job, self._snapshot.inherited)

    def _brief(self, index: int, setup: Any, delivery: tuple[Any, ...] | None = None) -> None:
        hand, canvas = self.hands[index], self._snapshot.canvas
        assert isinstance(hand, SpawnedHand)
        image_id = hand.worker.share(canvas.segment)
        hand.lineage = _lineage_of(self._job)
        canvas.readers.add(hand)
        hand.canvases[image_id] = canvas
        places = hand.places_of(self._snapshot.inherited)
        super()._brief(index, setup, (image_id, places, dict(os.environ), os.getcwd(), sys.path))
