"""Plans an epoch once, from the loader's options, its seeds and any state that it has loaded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import _torch
from .._job.job import EpochArgument
from .._random.seeds import MarkingRepeats, has_several_ranks
from .._resume.state import Position
from .._workers.runner import EpochPlan
from .loader_state import LoaderState
from .options import Options

if TYPE_CHECKING:
    from .._resume.trackers import Tracker


def plan_epoch(
    loader: Any,
    options: Options,
    requests: Iterator[Any],
    start: Position,
    tracker: Tracker | None,
    *,
    drawn_seed: int,
    workers: int,
    window: int,
) -> EpochPlan:
    """`start` has the iterator's seeds, and `drawn_seed` is the base seed that a new iterator would
    have. `window` is the most batches that workers load ahead, or 0 where there are none."""
    state, sampler = LoaderState.of(loader), _torch.index_sampler(loader)
    has_ranks = options.seed_per_batch and has_several_ranks(sampler)
    shared_seed = None if start.new_workers else start.shared_seed  # New ones start with it.
    if has_ranks:
        start = start._replace(seeds_by_keys=True)
    start, notes = (start, ()) if tracker is None else tracker.begin_epoch(start)
    seeds = state.seeds.begin_epoch(start.base_seed, start.seeds_by_keys)
    next_seeds, guesses = None, None
    if window and options.prefetch_next_epoch and state.prefetch.is_on:
        if tracker is None or tracker.allows_guesses:
            from .._prefetch.guesser import Guesser

            guesser = Guesser(
                loader,
                sampler,
                state.prefetch,
                epochs=state.seeds.epochs,
                count=window,
                draws_seed=options.seed_per_batch,
            )
            next_seeds, guesses = state.seeds.peek_epoch(has_ranks), iter(guesser)
        else:
            state.prefetch.skip("the dataset has a state_dict() of its own")
    # A tracker's state holds the counts that a patched loader's seeds do without.
    is_keyed = options.seeds_by_keys and tracker is None
    if is_keyed and (keyed := state.keyed_seeds.begin_epoch(loader, state.prepared(), drawn_seed)):
        seeds, next_seeds = keyed
        requests, guesses = MarkingRepeats(requests, sampler), guesses and MarkingRepeats(guesses)
    skips = options.max_bad_samples > 0
    return EpochPlan(
        requests,
        [
            EpochArgument(
                shared_seed=shared_seed,
                resume=note,
                skips_bad_samples=skips,
                image_facts=state.image_facts,
            )
            for note in notes or [None] * workers
        ],
        seeds if options.seed_per_batch else None,
        options.max_worker_restarts,
        loader.timeout if window and 0 < loader.timeout < 1e9 else None,
        first_number=start.batches,
        first_worker=start.next_worker if _torch.reads_a_stream(loader) else start.batches,
        guesses=guesses,
        next_seeds=next_seeds if options.seed_per_batch else None,
    )
