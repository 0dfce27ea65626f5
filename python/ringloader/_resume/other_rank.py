"""Resumes from the state of another rank, as Lightning has every rank do from that of rank 0."""

from typing import Any

from .._inspect import launcher
from .._inspect.samplers import SamplerChain
from .._random.states import PackedStates
from .._signals import IgnoringErrors
from .checksum import digest
from .generators import GLOBALS, after_draws, initial_seed
from .remainder import is_distributed
from .state import Mark, ResumeState


def rank_of(index_sampler: Any, dataset: Any) -> int | None:
    owners = SamplerChain(index_sampler).with_rank + SamplerChain(dataset).with_rank
    return int(owners[0].rank) if owners else launcher.rank()


def as_on_rank(sampler: Any, rank: int) -> Any:
    """A copy that gives that rank's keys, if only torch's `DistributedSampler` knows the rank."""
    chain = SamplerChain(sampler)
    if chain.with_rank and all(map(is_distributed, chain.with_rank)):
        with IgnoringErrors():
            other = SamplerChain(chain.copy_with(None, chain.with_rank[0].dataset)[0])
            for one in other.with_rank:
                one.rank = rank
            for new, old in zip(other, chain, strict=True):
                if hasattr(old, "generator"):  # The replay sets it.
                    new.generator = old.generator
            return other.samplers[0]
    return None


def seeded_apart(state: ResumeState, here: PackedStates, script_seed: int) -> set[str]:
    """The generators to which the script gives another seed in this process than it gave them in
    the saving one. Torch's global one stands for all three."""
    mark = state.position.sampler.cursor
    # A sampler that has epochs may seed its own generator for each.
    reseeded = mark.at_iter.keys() | mark.at_first.keys() if mark.epochs else set()
    seeds = {name: initial_seed(here[name]) for name in here.keys() - {*GLOBALS, *reseeded}}
    names = {
        name
        for name, seed in (seeds | {"torch": script_seed}).items()
        if name in state.generators and initial_seed(state.generators[name]) != seed
    }
    return names | set(GLOBALS) if "torch" in names else names


def with_own_seeds(state: ResumeState, rank: int, names: set[str]) -> ResumeState:
    """Ranks that the script has seeded apart must not all go on from the seeds of one."""
    generators, base_seed = dict(state.generators), state.position.base_seed
    for name in names - {"numpy", "python"}:
        seed = digest((name, generators[name], rank))
        generators[name] = after_draws(seed, 0)
        base_seed ^= seed
    position = state.position._replace(base_seed=base_seed)
    return state._replace(generators=generators, position=position)


def without_generators(mark: Mark) -> Mark:
    snapshots = tuple(point._replace(generators={}) for point in mark.snapshots)
    return mark._replace(at_iter={}, at_first={}, snapshots=snapshots)
