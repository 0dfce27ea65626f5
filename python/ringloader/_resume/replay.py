"""Brings a new cursor to a saved mark, and checks that it is the same place."""

import enum
import random
from typing import Any, NamedTuple

import numpy as np

from .._random.seeds import seed_batch
from .._signals import IgnoringErrors, ordinary_errors
from .checksum import digest
from .cursors import Cursor
from .generators import GLOBALS, NO_STATES, States, changed, only
from .source import load_own_iterator, load_states, unpickled
from .state import Mark, Snapshot


class Verdict(enum.Enum):
    UNCHECKED = enum.auto()  # Nothing had to be read again, or there is nothing to compare with.
    SAME = enum.auto()
    DIFFERENT = enum.auto()


class _Trial(NamedTuple):
    """One way to read from `base` to the mark."""

    base: Snapshot
    first: States  # The generators for the first item.
    later: States = (
        NO_STATES  # Those for the rest. Where there are any, the draws have to match too.
    )
    loads: bool = True


class Replay:
    """It sets the generators of this process, which the caller has to put back if they are not
    the source's alone. `loaded` then names those that the source has restored by itself."""

    def __init__(self, cursor: Cursor, mark: Mark) -> None:
        self._cursor, self._mark = cursor, mark
        self._saved = mark.snapshots[0] if mark.snapshots else Snapshot()
        self._entry = cursor.generators.capture()
        self._failure: RuntimeError | None = None
        self._last_item: Any = None
        self.loaded: set[str] = set()
        cursor.drawn |= mark.at_first.keys()

    def run(self) -> Verdict:
        """Raises a RuntimeError if the source fails or ends before it comes to the mark."""
        cursor, mark, verdict = self._cursor, self._mark, Verdict.UNCHECKED
        if not mark.begun:
            source, _, *inner = unpickled(self._saved.states) or (None, None)
            load_states([cursor.source, *cursor.inner], [source, *inner])
            for sampler, epoch in zip(cursor.epochal, mark.epochs, strict=False):
                sampler.set_epoch(epoch)
            cursor.may_be_stale = self._saved.states is not None
            return verdict
        if mark.ended and (cursor.collate is not None or self._saved.count == mark.count > 0):
            self._restore_end()
        elif mark.snapshots and mark.snapshots[-1].count > mark.count:
            verdict = self._find_start()
        else:
            verdict = self._search()
        cursor.ended = mark.ended
        cursor.go_on_from(mark._replace(errors=cursor.errors, digest=cursor.digest, last_key=None))
        return verdict

    def _find_start(self) -> Verdict:
        """The saved state is either where the pass began, or what the pass before it left."""
        wanted = digest(unpickled(self._mark.snapshots[-1].states))
        for loads in (False, True):
            self._restart(_Trial(self._saved, self._mark.at_first, loads=loads))
            if digest(unpickled(self._cursor.state_after_first_item().states)) == wanted:
                return Verdict.SAME
        return Verdict.DIFFERENT

    def _trials(self) -> list[_Trial]:
        mark, trials = self._mark, []
        for base in mark.snapshots or [self._saved]:
            if base.count < mark.count and mark.digest is not None:
                if base.generators and base.count:
                    trials.append(_Trial(base, base.generators, base.generators))
                    trials.append(_Trial(base, mark.at_first, base.generators))
                trials.append(_Trial(base, mark.at_first))
                if base.count == 0 and base.states:  # It may be the state of the last pass's end.
                    trials.append(_Trial(base, mark.at_first, loads=False))
        return trials

    def _search(self) -> Verdict:
        cursor, mark, saved = self._cursor, self._mark, self._saved
        trials, fallback = self._trials(), _Trial(saved, mark.at_first)
        is_same = any(self._try(trial) for trial in trials)
        if not is_same and (self._holds_nothing_back() or (trials and self._stands_at_saved())):
            return Verdict.UNCHECKED
        if not is_same and trials[-1:] != [fallback]:
            self._try(fallback)
        if self._failure is not None and not mark.ended:
            raise self._failure
        if mark.ended and not cursor.ended:
            cursor.attempt()  # The source sees its pass end.
        cursor.count = mark.count
        if not is_same and saved.count == mark.count:
            self._begin_generator()
            return Verdict.UNCHECKED
        self._avoid_old_draws()
        if is_same:
            return Verdict.SAME
        if mark.digest is None and mark.last_key in (None, _last_index(self._last_item)):
            return Verdict.UNCHECKED
        return Verdict.DIFFERENT

    def _try(self, trial: _Trial) -> bool:
        cursor, mark = self._cursor, self._mark
        self._restart(trial)
        self._failure, last_batch = None, mark.count - cursor.size
        if trial.later and trial.later is not trial.first:
            cursor.peeked = [cursor.attempt()]
            cursor.generators.restore(only(trial.later, trial.later.keys() - self.loaded))
        while cursor.count < mark.count and self._failure is None:
            try:
                self._skip_batch(min(cursor.size, mark.count - cursor.count))
            except StopIteration:
                pass
            except ordinary_errors() as error:
                if mark.digest is not None and cursor.errors > mark.errors:
                    self._fail(f"raised {error!r} at item {cursor.count}", error)
            if cursor.ended and cursor.count < mark.count:
                if mark.digest is None and cursor.collate is None and cursor.count > last_batch:
                    break  # Format 1 counted some samplers' keys only in whole batches.
                self._fail(f"ended after {cursor.count} items", None)
        is_same = self._failure is None and cursor.digest == mark.digest
        return is_same and (not trial.later or self._has_same_draws())

    def _holds_nothing_back(self) -> bool:
        """Goes on from the latest state of a wrapped sampler, if that leaves all the batches."""
        cursor, mark = self._cursor, self._mark
        if not (cursor.is_wrapper and mark.snapshots and mark.snapshots[-1].count == mark.count):
            return False
        trial = _Trial(mark.snapshots[-1], mark.at_first)
        try:
            left = len(cursor.source) - mark.count
        except TypeError:
            return False
        self._restart(trial)
        if len(cursor.take(left + 1)) != left:
            return False
        self._restart(trial)
        return True

    def _stands_at_saved(self) -> bool:
        """A source that draws both its order and its samples gives other samples in every trial.
        If the last has brought it to its saved state, only the generators are left to set."""
        cursor, saved = self._cursor, self._saved
        if self._failure is not None or saved.count != cursor.count or not saved.generators:
            return False
        if digest(unpickled(cursor.snapshot({}).states)) != digest(unpickled(saved.states)):
            return False
        cursor.digest = saved.digest
        cursor.generators.restore(saved.generators)
        return True

    def _has_same_draws(self) -> bool:
        cursor = self._cursor
        return cursor.digest_of_draws(cursor.generators.capture()) == self._mark.draws

    def _avoid_old_draws(self) -> None:
        """A worker's generators, as the replay has left them, may be behind the saved ones."""
        cursor, mark = self._cursor, self._mark
        if cursor.in_worker and self._saved.generators and not self._has_same_draws():
            cursor.generators.restore(self._saved.generators)
            if self._saved.count < mark.count:
                self._reseed()

    def _reseed(self) -> None:
        self._cursor.drawn.update(GLOBALS)
        seed_batch(random.getrandbits(64) ^ self._mark.draws)

    def _fail(self, what: str, cause: Exception | None) -> None:
        name = "sampler" if self._cursor.collate is None else "dataset"
        self._failure = RuntimeError(
            f"cannot resume: the {name} had given {self._mark.count} items when the state was "
            f"saved, but it {what} when it was read again"
        )
        self._failure.__cause__ = cause

    def _skip_batch(self, size: int) -> None:
        cursor = self._cursor
        if cursor.collate is None:
            self._last_item = cursor.take(size)
            return
        samples = [next(cursor) for _ in range(size)]
        with IgnoringErrors():  # The loop has had that one.
            cursor.collate(samples)  # It may draw from the generators that the stream draws from.

    def _restart(self, trial: _Trial) -> None:
        """The order is torchdata's: the source's state, `iter()`, and then the iterator's."""
        cursor, base, generators = self._cursor, trial.base, self._cursor.generators
        cursor.count, cursor.errors, cursor.digest = base.count, base.errors, base.digest
        cursor.ended, cursor.may_be_stale, cursor.peeked = False, False, []
        source, iterator, *inner = unpickled(base.states if trial.loads else None) or (None, None)
        generators.restore(self._entry | self._mark.at_first | self._mark.at_iter)
        for sampler, epoch in zip(cursor.epochal, self._mark.epochs, strict=False):
            sampler.set_epoch(epoch)
        before = generators.capture()
        load_states([cursor.source, *cursor.inner], [source, *inner])
        self.loaded = changed(before, generators.capture())
        cursor.iterator = iter(cursor.source)
        before = generators.capture()
        own_state = source if iterator is None else iterator
        if cursor.iterator is cursor.source and own_state is not None:
            load_own_iterator(cursor.source, own_state, base.count > 0)
        else:
            load_states([cursor.iterator], [iterator])
        self.loaded |= changed(before, generators.capture())
        generators.restore(only(trial.first, trial.first.keys() - self.loaded))
        cursor.may_be_stale = self._mark.count == 0 and base.states is not None

    def _begin_generator(self) -> None:
        """A generator does nothing until it is asked, and may then draw its order. So it gives its
        first item with the generators of the pass's start, which it must not go on from."""
        cursor, mark = self._cursor, self._mark
        started_with = mark.at_first.keys() - self.loaded
        if mark.digest is None and mark.count == 0:  # Release 0.1.0 began again, with new draws.
            cursor.may_be_stale = False
            cursor.peeked = [cursor.attempt()]
            if isinstance(cursor.peeked[0][1], StopIteration):
                cursor.iterator, cursor.peeked = iter(cursor.source), []
                cursor.peeked = [cursor.attempt()]
        elif started_with and mark.count and not mark.ended:
            cursor.peeked = [cursor.attempt()]
            cursor.generators.restore(only(self._saved.generators, started_with))

    def _restore_end(self) -> None:
        """Reads nothing again, but leaves the source and the generators as its end did."""
        cursor, mark, saved = self._cursor, self._mark, self._saved
        if saved.states is not None:
            self._restart(_Trial(saved, mark.at_first))
            cursor.may_be_stale = False
            if not isinstance(cursor.attempt()[1], StopIteration):  # It had turned to a new pass.
                source, iterator, *_ = unpickled(saved.states)
                is_own = cursor.iterator is cursor.source and source is None
                load_states([cursor.source], [iterator if is_own else source])
        cursor.count, cursor.errors, cursor.digest = mark.count, mark.errors, mark.digest or 0
        if mark.snapshots:
            cursor.generators.restore(saved.generators)
        elif cursor.in_worker and (mark.at_iter or mark.at_first):
            # The end is not on record, and a persistent worker must not draw this epoch again.
            cursor.generators.restore(mark.at_first | mark.at_iter)
            self._reseed()


def _last_index(keys: Any) -> Any:
    """What format 1 kept of the last key, or of the last batch of keys."""
    for _ in range(2):
        keys = keys.tolist() if isinstance(keys, (np.generic, np.ndarray)) else keys
        keys = keys[-1] if type(keys) in (list, tuple) and keys else keys
    return keys if isinstance(keys, (int, np.integer)) else None
