"""The moment of a fit loop from which a resume goes on."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ..._random.states import PackedStates

FORMAT = 1

Stage = Literal[
    "training",  # The epoch has more batches.
    "trained",  # It has none, but its validation or the hooks of its end have yet to finish.
    "ended",  # The next epoch is due.
]


class Moment(NamedTuple):
    """That of one rank. It is stored as a dict of its fields."""

    epoch: int
    batches: int  # Those of the epoch whose gradients are in the weights.
    stage: Stage
    length: int | None  # Of the epoch, where Lightning knows it.
    logged_steps: int  # Lightning's count of steps for its loggers.
    built_in_epoch: int  # When Lightning last asked the program for its loaders.
    validation_is_due: bool  # Also one that has begun. The other fields are then from before it.
    # For each loader that has a state: that state, or None if the loader is not ours.
    states: list[dict[str, Any] | None]
    cycled: list[bool]  # In the mode "max_size_cycle", whether each loader has ended once.
    loaders_generators: PackedStates  # The global ones, as they were when `states` was taken.
    generators: PackedStates  # As they are, which differs if Lightning has read a batch ahead.
    # For each validation loader, whether it has persistent workers that have drawn their seeds.
    validation_workers: Sequence[bool] = ()
    validation_built_in_epoch: int = 0


def parse(stored: dict[str, Any], rank: int, world_size: int) -> Moment:
    """The moment of this rank, or else that of rank 0 without its global generators."""
    if stored["format"] > FORMAT:
        raise ValueError(
            f"ringloader's entry in this checkpoint has format {stored['format']}, and this "
            f"release reads formats up to {FORMAT}: upgrade ringloader"
        )
    if stored["world_size"] == world_size and rank < len(stored["ranks"]):
        return Moment(**stored["ranks"][rank])
    return Moment(**stored["ranks"][0])._replace(loaders_generators={}, generators={})


def from_counters(loop: Any) -> Moment:
    """The moment of a checkpoint that has only Lightning's counters and the loaders' states, as
    those of releases 0.1.0 and 0.2.0 have. The loop has loaded it."""
    epochs, progress = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    batches = progress.current
    at_batch_end = batches.ready == batches.processed > batches.completed
    at_epoch_end = epochs.processed > epochs.completed
    # Lightning 2.6 does not count the start of an epoch that follows a resume from a last batch.
    in_epoch = not at_epoch_end and (epochs.started > epochs.processed or at_batch_end)
    epoch = max(epochs.processed - (not in_epoch), 0)
    stage: Stage = "training"
    if progress.is_last_batch:
        stage = "trained" if in_epoch and not at_batch_end else "ended"
    elif epochs.processed and not in_epoch and loop.max_steps == -1:
        stage = "ended"
    return Moment(
        epoch=epoch,
        batches=batches.ready,
        stage=stage,
        length=None,
        logged_steps=loop.epoch_loop._batches_that_stepped + at_batch_end,
        built_in_epoch=epoch,
        validation_is_due=False,
        states=loop._combined_loader_states_to_load,
        cycled=[],
        loaders_generators={},
        generators={},
    )
