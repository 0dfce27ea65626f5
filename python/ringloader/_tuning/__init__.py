"""Gives a loader the patch's `num_workers`, `persistent_workers` and `prefetch_factor`.

They are set on the loader itself, so everything after that is as if the script had passed them.
"""

import sys
import warnings
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import _settings, _torch
from .._diagnosis.measure import one_line_on, title_of, why_not_tunable
from .._diagnosis.obstacles import is_sharded_by_library, why_unshareable
from .._iteration.loader_state import LoaderState
from .._signals import ordinary_errors
from .held import Held
from .trial import run_trial, why_not_sharded

_DEFAULT_PREFETCH_FACTOR = 2


class _Setting(NamedTuple):
    """The loader's attributes of these names."""

    num_workers: int
    persistent_workers: bool
    prefetch_factor: int | None
    timeout: float

    @classmethod
    def of(cls, loader: Any) -> "_Setting":
        return cls(*(getattr(loader, name) for name in cls._fields))

    def with_(self, asked: dict[str, Any]) -> "_Setting":
        setting = self._replace(**asked)
        if setting.num_workers == 0:
            return self if self.num_workers == 0 else _Setting(0, False, None, 0)
        return setting._replace(prefetch_factor=setting.prefetch_factor or _DEFAULT_PREFETCH_FACTOR)

    def apply_to(self, loader: Any) -> None:
        if self != self.of(loader):  # Torch lets nobody set `persistent_workers`.
            vars(loader).update(self._asdict(), _iterator=None)


@dataclass
class _Tuning:
    own: _Setting  # What the script had set.
    asked: dict[str, Any]
    applied: _Setting
    held: Held | None = None  # What the workers hold, where only the patch keeps them.


_tuned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_said: set[str] = set()


def _say(text: str) -> None:
    if not _settings.is_under_run:
        warnings.warn(text, stacklevel=5)
    elif text not in _said:  # Many scripts switch warnings off.
        _said.add(text)
        print(f"ringloader: {text}", file=sys.stderr)


def _why_wrong(loader: Any, own: _Setting, wanted: _Setting) -> str | None:
    """What the script does today is taken to be right, so only what is new is looked at."""
    if getattr(loader, "prefetch_next_epoch", False) and not wanted.persistent_workers:
        return "it has prefetch_next_epoch=True, which needs persistent workers"
    gets_first = own.num_workers == 0 < wanted.num_workers
    gets_several = own.num_workers < 2 <= wanted.num_workers
    if (gets_first or gets_several) and (reason := why_unshareable(loader)):
        return reason
    gets_kept = wanted.persistent_workers and not own.persistent_workers
    is_split_anew = max(wanted.num_workers, 1) != max(own.num_workers, 1)
    is_stream = _torch.reads_a_stream(loader)
    is_new = gets_first or (gets_kept or is_split_anew if is_stream else gets_several)
    if not (wanted.num_workers and is_new):
        return None
    needs_proof = is_stream and is_split_anew and not is_sharded_by_library(loader.dataset)
    outcomes = run_trial(loader, wanted.num_workers if is_stream else 1, reads_whole=needs_proof)
    if (gets_first or gets_several) and (copied := outcomes and outcomes[0].copied_generators):
        return f"it draws from {copied[0]}, so all the workers would draw the same numbers"
    if any(one.goes_on for one in outcomes):
        if not is_stream:
            return "each sample depends on those loaded before, so the workers would repeat samples"
        if gets_first or gets_kept:
            return "each pass over the stream depends on the one before, which workers would alter"
    return why_not_sharded(loader, outcomes) if needs_proof else None


def _refusal(loader: Any, own: _Setting, wanted: _Setting) -> str | None:
    try:
        return why_not_tunable(loader) or _why_wrong(loader, own, wanted)
    except ordinary_errors() as error:
        return f"a trial in a worker has failed with {one_line_on(error)}"


def tune(loader: Any, asked: dict[str, Any]) -> None:
    """It decides once, unless the patches or the script change their minds."""
    state = LoaderState.of(loader)
    tuning: _Tuning | None = state.tuning
    if tuning is not None and (tuning.asked, tuning.applied) == (asked, _Setting.of(loader)):
        return
    if torch.utils.data.get_worker_info() is not None:
        return
    _restore(loader)
    own = _Setting.of(loader)
    wanted = own.with_(asked)
    if wanted != own and (reason := _refusal(loader, own, wanted)):
        state.refusal, wanted = f"Its workers are left alone, since {reason}.", own
    wanted.apply_to(loader)
    state.tuning, _tuned[id(loader)] = _Tuning(own, asked, wanted), loader
    if state.refusal:
        _say(f"{title_of(loader)}: {state.refusal}")


def _is_in_use(loader: Any) -> bool:
    """Whether the program holds the loader's iterator in mid-epoch."""
    alone = {"_iterator": object()}
    is_held = sys.getrefcount(vars(loader)["_iterator"]) > sys.getrefcount(alone["_iterator"])
    return is_held and loader._iterator._tasks_outstanding > 0


def renew_stale_workers(loader: Any) -> None:
    """Call it before each epoch. A script that keeps no workers counts on each `iter()` giving an
    iterator of its own, with the dataset as it is then."""
    tuning: _Tuning | None = LoaderState.of(loader).tuning
    if tuning is None or tuning.own.persistent_workers or not loader.persistent_workers:
        return
    before, tuning.held = tuning.held, Held(loader)
    if before is None or loader._iterator is None:
        return
    if not (comparison := before.compare(tuning.held)).unchanged:
        loader._iterator = None
        _say(f"{title_of(loader)}: Its workers are not kept, since {comparison}.")
    elif _is_in_use(loader):
        loader._iterator = None


def _restore(loader: Any) -> None:
    """What the script has set in the meantime stays."""
    state = LoaderState.of(loader)
    if (tuning := state.tuning) is not None:
        values = zip(tuning.own, tuning.applied, _Setting.of(loader), strict=True)
        kept: list[Any] = [own if now == applied else now for own, applied, now in values]
        _Setting(*kept).with_({}).apply_to(loader)
    state.tuning = state.refusal = None


def restore_all(asked: dict[str, Any]) -> None:
    """Gives their own setting back to the loaders that were tuned by anything but `asked`."""
    for loader in list(_tuned.values()):
        if (tuning := LoaderState.of(loader).tuning) is not None and tuning.asked != asked:
            _restore(loader)
