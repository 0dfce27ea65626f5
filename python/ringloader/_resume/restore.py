"""Restores a loaded state in the loop's process, and reports a replay that differs."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from .._inspect.samplers import SamplerChain
from .._random.states import PackedStates
from . import other_rank
from .cursors import Cursor, SamplerCursor
from .generators import GLOBALS, LoaderGenerators, changed, only
from .remainder import Remainder, has_remainder, is_distributed
from .replay import Match
from .requests import Requests, SamplerStep, source_of
from .search import replay_of
from .source import load_states
from .state import Mark, ResumeState, misfit, unpickled


class Resumption:
    """One resume. Make it before the iterator, which draws seeds that the run has already had.

    Args:
        rank: That of this process.
        sizes: The saved run's number of ranks and keys for each batch, if the loader has others.
        script_seed: `torch.initial_seed()` as the state was loaded.
    """

    def __init__(
        self,
        state: ResumeState,
        generators: LoaderGenerators,
        rank: int | None,
        script_seed: int,
        sizes: tuple[int, int] | None,
    ) -> None:
        # A foreign state is one that another rank has saved.
        self.is_foreign = None not in (rank, state.rank) and rank != state.rank
        here = generators.capture()
        self._apart: set[str] = set()  # The generators that have another seed on the saving rank.
        if self.is_foreign:
            self._apart = other_rank.seeded_apart(state, here, script_seed)
        self.state = other_rank.with_own_seeds(state, rank or 0, self._apart)
        self._generators, self._rank, self._script_seed = generators, rank, script_seed
        self._scripts = only(here, GLOBALS)  # The global generators, as the script has them.
        self._restored_by_source: PackedStates = {}
        self.sizes, self.skipped = sizes, state.scope.skipped
        if sizes is not None:
            (ranks, size), (mark, _, pending) = sizes, state.position.sampler
            given = min(mark.count, state.position.batches * size) if pending else mark.count
            self.skipped += given * ranks

    def leave_global_generators(self) -> None:
        """Undoes the draws of the iterator and the replay. Only the first call counts."""
        self._generators.restore(self._scripts)
        self._scripts = {}

    def finish(self) -> None:
        """From here on, the loader draws what the saved one would have drawn next."""
        self.leave_global_generators()
        saved = self.state.generators
        if saved:  # Format 1 has none.
            saved = saved | self._restored_by_source
        self._generators.go_on_from(saved, self._script_seed)

    @contextlib.contextmanager
    def _watching_source(self) -> Iterator[None]:
        """Keeps what a `load_state_dict()` sets of generators that the state knows nothing of."""
        before = self._generators.capture()
        yield
        after = self._generators.capture()
        unknown = changed(before, after) - self.state.generators.keys()
        self._restored_by_source |= only(after, unknown)

    def _replay(self, cursor: Cursor, mark: Mark) -> Match:
        replay = replay_of(cursor, mark, self.is_foreign)
        with self._watching_source():
            match = replay.run()
        if cursor.peeked:  # The source has drawn one item ahead from what it restored.
            self._restored_by_source |= only(self._generators.capture(), replay.loaded)
        return match

    def local_stream(self, cursor: Cursor) -> None:
        mark = self.stream_mark(self.state.position.streams[0], in_worker=False)
        if self._replay(cursor, mark) is Match.DIFFERENT:
            self.report_stream(mark)

    def local_dataset(self, dataset: object) -> None:
        with self._watching_source():
            for states in self.state.position.datasets:
                load_states([dataset], unpickled(states))

    def before_first_epoch(self, cursor: Cursor, dataset: object) -> None:
        self._replay(cursor, self.state.position.sampler.cursor._replace(epochs=()))
        self.local_dataset(dataset)
        self.finish()

    def stream_mark(self, mark: Mark, in_worker: bool) -> Mark:
        position = self.state.position
        if self.is_foreign and in_worker and position.new_workers:  # They seed themselves.
            mark = other_rank.without_generators(mark)
        is_over = position.finished and mark.begun and not mark.snapshots
        return mark._replace(ended=True) if is_over else mark

    def report_stream(self, mark: Mark) -> None:
        """Another rank's samples always differ. That matters only if generators decide them."""
        has_other_draws = bool(self._apart) or not self.state.position.new_workers
        if not self.is_foreign or (has_other_draws and (mark.at_first or mark.at_iter)):
            self._warn("The dataset did not repeat its samples")

    def sampler(self, requests: Requests, index_sampler: Any) -> SamplerStep:
        """Returns the step at which the loop goes on."""
        position, cursor = self.state.position, requests.cursor
        mark, ahead, pending = position.sampler
        self._generators.shuffle_as_in(self.state.generators)
        scripts_epochs = [sampler.epoch for sampler in cursor.with_epoch]
        as_saved, checksum = self._replay_as_saved(requests, source_of(index_sampler))
        if self.sizes and self.skipped:
            self._begin_remainder(cursor, mark._replace(ended=mark.ended and not pending))
            match, ahead, pending = as_saved, 0, ()
        else:
            match = self._replay(cursor, mark)
            # A sampler that took its rank's keys as it was made cannot give another rank's.
            if self.is_foreign and checksum == cursor.digest and match is not Match.SAME:
                as_saved = Match.UNCHECKED
        first = requests.begin(position.batches, pending)
        requests.read_ahead(ahead)
        if self.sizes and not mark.ended:  # The saved run had drawn another number of keys ahead.
            own = (mark.at_first | mark.at_iter).keys() - set(GLOBALS) - self._apart
            self._restored_by_source |= only(self._generators.capture(), own)
        # Lightning sets the epoch only after iter(), and a script may have set the next one.
        for sampler, epoch in zip(cursor.with_epoch, scripts_epochs, strict=True):
            if epoch > sampler.epoch:
                sampler.set_epoch(epoch)
        if self.is_foreign:
            self._check_keys_are_own(match, index_sampler, pending)
            drew = not self._apart.isdisjoint(mark.at_first | mark.at_iter)
            match = Match.DIFFERENT if drew and not mark.ended else as_saved
        # Once an epoch has ended, the saved generators decide the next, whatever the replay gave.
        if match is Match.DIFFERENT and not (mark.ended and (mark.at_first or mark.at_iter)):
            self._warn("The sampler did not repeat its order", mark.ended)
        return first

    def _replay_as_saved(self, requests: Requests, sampler: Any) -> tuple[Match, int | None]:
        """The checksum is of the saved rank's batches, so those are drawn to compare with it.
        Returns the checksum that they have now too."""
        state, size, saved = self.state, requests.cursor.size, None
        is_shared = is_distributed(sampler) and has_remainder(sampler)
        if is_shared if self.is_foreign else self.sizes:
            ranks, size = self.sizes or (sampler.num_replicas, size)
            saved = Remainder(sampler, state.scope.skipped, (state.rank or 0, ranks))
        elif self.is_foreign:
            saved = other_rank.as_on_rank(sampler, state.rank or 0)
        if saved is None:
            return Match.UNCHECKED, None
        before = self._generators.capture()
        try:
            cursor = SamplerCursor(saved, self._generators, size, 0)
            return replay_of(cursor, state.position.sampler.cursor).run(), cursor.digest
        finally:
            self._generators.restore(before)

    def _begin_remainder(self, cursor: Cursor, mark: Mark) -> None:
        """Starts a pass of its own, over what the saved pass had left."""
        cursor.set_epochs(mark.epochs)
        self._generators.restore(mark.at_first | mark.at_iter)
        cursor.start()
        cursor.ended, cursor.mark = mark.ended, cursor.mark._replace(ended=mark.ended)

    def _check_keys_are_own(self, match: Match, index_sampler: Any, pending: object) -> None:
        mark = self.state.position.sampler.cursor
        repeats = match is Match.SAME and any(point.states for point in mark.snapshots)
        if pending or (repeats and SamplerChain(index_sampler).with_rank):
            raise misfit(
                f"it holds indices that rank {self.state.rank} had drawn, and this is rank "
                f"{self._rank}. Save a state for each rank, or use a sampler whose state is only "
                "its position"
            )

    def _warn(self, what: str, had_ended: bool = False) -> None:
        effect = "the rest of this epoch may lose some samples and repeat others"
        if had_ended:
            effect = "later epochs will differ from those of the saved run, and may repeat its own"
        remedy = "Give it state_dict() and load_state_dict()."
        if self.is_foreign:
            remedy = f"The state is that of rank {self.state.rank}: save one for each rank."
        warnings.warn(f"{what}, so {effect}. {remedy}", RuntimeWarning, stacklevel=2)
