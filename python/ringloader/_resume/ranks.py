"""Resumes from the state of another rank, as Lightning has every rank do from that of rank 0."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from .. import _seeds
from .digest import digest
from .generators import initial_seed, pack_torch
from .state import Mark, ResumeState


def ranked_samplers(index_sampler: Any) -> list[Any]:
    samplers = _seeds.samplers_in(index_sampler)
    return [one for one in samplers if type(getattr(one, "rank", None)) is int and one.rank >= 0]


def rank_of(index_sampler: Any, dataset: Any) -> int | None:
    for owner in ranked_samplers(index_sampler) + ranked_samplers(dataset):
        return int(owner.rank)
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def can_stand_in(sampler: Any) -> bool:
    """Whether another value of `rank` is all that it takes to give that rank's keys."""
    return type(sampler).__iter__ is DistributedSampler.__iter__


def is_seeded_apart(state: ResumeState, script_seed: int) -> bool:
    return "torch" in state.generators and initial_seed(state.generators["torch"]) != script_seed


def with_own_seeds(state: ResumeState, rank: int) -> ResumeState:
    """Ranks that the script has seeded apart must not all go on from the seeds of one."""
    seed = digest((state.generators["torch"], rank))
    torch_state = pack_torch(torch.Generator().manual_seed(seed).get_state())
    position = state.position._replace(base_seed=state.position.base_seed ^ seed)
    return state._replace(generators=state.generators | {"torch": torch_state}, position=position)


def without_generators(mark: Mark) -> Mark:
    snapshots = tuple(snapshot._replace(generators={}) for snapshot in mark.snapshots[:1])
    return mark._replace(at_iter={}, at_first={}, snapshots=snapshots)
