"""Tells the variables on which samples depend from those that only keep books."""

import functools
import itertools
import types
from collections.abc import Iterable, Iterator

from .item_uses import ItemUses
from .statements import LOCAL, Effect, Statement, Statements
from .values import ALL, ITEM, KEY

_CLOCKS = {"time", "time_ns", "monotonic", "perf_counter", "now"}
_CLOSES = {"close", "release"}
_STORES = (Effect.SET, Effect.SET_ITEM, Effect.EDIT)

_statements_of = functools.lru_cache(1024)(Statements)


def _governed_by(test: Statement, statements: list[Statement]) -> list[Statement]:
    """Those that it skips or repeats."""
    first, last = sorted((test.end, test.skips_to))
    return [one for one in statements if first < one.end <= last and one is not test]


def _owners(store: Statement) -> tuple[str, ...]:
    return store.target[:-1] if store.effect is Effect.SET else store.target


def _with_hidden_misses(uses: list[ItemUses]) -> Iterator[str]:
    """The containers that code expects to hold an item, and reads in such a way that a load would
    not fail if another had removed it."""
    catching, size = {one.function for one in uses if one.catches_misses}, -1
    while size < (size := len(catching)):
        catching.update(*[one.called for one in uses if one.function in catching])
    for use in uses:
        for read in use.reads:
            fillers = (one.function for one in uses if read.container in one.filled)
            is_hidden = read.hides_miss or use.function in catching
            if is_hidden and not read.after.isdisjoint(fillers):
                yield read.container


class Flow:
    """A variable is *live* if its value may reach a sample. A counter that is only counted up,
    logged, or compared before a `raise` is not. What cannot be followed counts as live."""

    def __init__(self, codes: Iterable[types.CodeType]) -> None:
        functions = list(map(_statements_of, codes))
        statements = [one for function in functions for one in function.all]
        self._stores = [one for one in statements if one.effect in _STORES and one.target]
        self._tests = [
            (test, _governed_by(test, function.all))
            for function in functions
            for test in function.all
            if test.effect is Effect.TEST
        ]
        self.live: set[str] = set()
        self.tested: set[str] = set()  # What the tests that matter read.
        self._needed: set[int] = set()  # The ids of the statements that matter.
        self._spread(statements)

        self.assigned = {one.target[-1] for one in self._stores if one.effect is Effect.SET}
        needed = [one for one in self._stores if id(one) in self._needed]
        self.assigned_live = {one.target[-1] for one in needed if one.effect is Effect.SET}
        # Those in whose attributes or items something that matters is stored.
        self.filled = {name for one in needed for name in _owners(one)}
        self.pruned = {name for function in functions for name in function.pruned}
        self.taken = {name for function in functions for name in function.taken}
        self.accumulated = {name for function in functions for name in function.accumulated}
        self.refined = {name for function in functions for name in function.items.refined}
        rewrites = (one for function in functions for one in function.items.rewrites)
        self.rewrites = [one for one in rewrites if self.reads_contents(one.container)]
        self.indexed = {name for function in functions for name in function.indexed}
        # A local variable may lead to a shared dict, in a way that cannot be followed.
        names = {name for function in functions for name in function.set_in_locals}
        shared = {name for function in functions for name in function.set_in_shared}
        self.set_in_locals = set(itertools.filterfalse(self.is_counter, names - shared))
        self.edited = {one.target[-1] for one in self._stores if one.effect is not Effect.SET}
        self.edited |= self.pruned
        self.made_once = self.assigned - {
            name for function in functions for name in self._made_otherwise(function.all)
        }
        # A memo is asked for one item at a time, which is made if it is missing.
        parallel = self.edited & {name for function in functions for name in function.parallel}
        memos = parallel | {name for function in functions for name in function.asked}
        memos -= {name for function in functions for name in function.listed}
        memos -= set(self._announced_early())
        memos -= self.pruned.intersection(_with_hidden_misses([one.items for one in functions]))
        self.memos = {one for one in memos if self.live.isdisjoint((one + ALL, one + KEY))}
        # A load may then miss an item, which another has removed or has yet to store.
        self.may_miss_items = not self.memos.isdisjoint(self.pruned | parallel)
        # The variables that loads change in several steps, between which others can see them.
        self.changing = (self.assigned_live - self.made_once) & shared
        self.changing |= set(filter(self.reads_contents, self.edited - self.memos))
        self.swapped = self._swapped(statements)
        overwritten = {name for function in functions for name in function.overwritten}
        self.reused = self._reused(statements, overwritten)

    def reads_contents(self, name: str) -> bool:
        return not self.live.isdisjoint((name + ALL, name + ITEM, name + KEY))

    def _spread(self, statements: list[Statement]) -> None:
        size = -1
        while size < (size := len(self.live) + len(self._needed)):
            for one in statements:
                if one.effect is Effect.USE or not self.live.isdisjoint(one.target):
                    self._needed.add(id(one))
                    self.live |= one.reads - set(one.target[-1:])
            for test, governed in reversed(self._tests):
                self._spread_through(test, governed)

    def _spread_through(self, test: Statement, governed: list[Statement]) -> None:
        """A test matters if it governs a statement that does, or a part of an expression."""
        is_loop = test.skips_to < test.end
        is_block = is_loop or any(one.end == test.skips_to for one in governed)
        needed = [one for one in governed if id(one) in self._needed]
        if needed or not is_block:
            reads = test.reads
            if is_block and all(one.effect in (Effect.SET_ITEM, Effect.TEST) for one in needed):
                # It may ask whether a memo is full.
                reads -= {one.target[-1] + ALL for one in needed if one.target}
            if governed and (first := governed[0]).skips_to == test.skips_to:
                # It may be `if memo and key in memo`.
                reads -= {one.replace(ITEM, ALL) for one in first.reads if one.endswith(ITEM)}
            self._needed.add(id(test))
            self.live |= reads
            self.tested |= reads

    def _made_otherwise(self, statements: list[Statement]) -> Iterator[str]:
        """The variables that are set in another way than by `if x is None: x = make()`."""
        test = None
        for one in statements:
            if one.effect is Effect.TEST and one.reads:
                test = one
            elif one.effect is Effect.SET:
                name = one.target[-1]
                asks = {*one.target, name + ALL, *(owner + KEY for owner in one.target)}
                # If the test skips more, the value is set up further while others can see it.
                if not (test and {name} <= test.reads <= asks and test.skips_to <= one.end):
                    yield name

    def _swapped(self, statements: list[Statement]) -> set[str]:
        """The handles that are closed and replaced as the key demands, which cannot be undone."""
        changing = {name for name in self.assigned_live - self.made_once if LOCAL not in name}
        tests = (test.reads for test, _ in self._tests if id(test) in self._needed)
        if not any(reads & changing and any(LOCAL in one for one in reads) for reads in tests):
            return set()
        closes = (one.reads for one in statements if not one.reads.isdisjoint(_CLOSES))
        return changing & {name for reads in closes for name in reads}

    def _reused(self, statements: list[Statement], overwritten: set[str]) -> set[str]:
        """The objects that one statement overwrites or calls for an effect, and another reads."""
        needed = [one for one in statements if id(one) in self._needed]
        calls = (one for one in needed if one.effect in (Effect.USE, Effect.EDIT))
        read = {name for one in needed for name in one.reads - set(one.target)}
        return read & (overwritten | {name for one in calls for name in one.target[-1:]})

    def _announced_early(self) -> Iterator[str]:
        """The containers that get an item before the work for that item is done."""
        for test, governed in self._tests:
            stores = [
                one
                for one in governed
                if one.effect in (Effect.SET_ITEM, Effect.EDIT) and id(one) in self._needed
            ]
            for first, later in itertools.pairwise(stores):
                is_unfinished = first.effect is Effect.EDIT or first.target == later.target
                if is_unfinished and first.target and first.target[-1] + ITEM in test.reads:
                    yield first.target[-1]

    def is_counter(self, name: str) -> bool:
        """Whether each new value comes from a clock, or from a variable that adds to itself."""
        sources = [self._sources(one.reads) for one in self._stores if one.target[-1] == name]
        return bool(sources) and all(
            names & _CLOCKS or any(map(self._adds_to_itself, names)) for names in sources
        )

    def _adds_to_itself(self, name: str) -> bool:
        stores = (one for one in self._stores if one.target[-1] == name and name.isidentifier())
        return any(name in self._sources(one.reads) for one in stores if one.effect != Effect.EDIT)

    def _sources(self, reads: frozenset[str]) -> set[str]:
        found, size = set(reads), -1
        while size < (size := len(found)):
            found.update(*[one.reads for one in self._stores if one.target[-1] in found])
        return found
