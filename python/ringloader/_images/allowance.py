"""Keeps a program that changes its steps all the time from paying more for plans than they save.

The unit is about the time that one plan takes to make. While there is none left, `Compose` runs as
torchvision wrote it.
"""

_MOST = 32.0
_FOR_A_CALL, _FOR_A_PLAN_THAT_HOLDS = 1 / 256, 1 / 16
_VALUES_FOR_A_PLAN = 3 * 192 * 192  # To make a tensor of that size natively saves at least as much.


class Allowance:
    def __init__(self) -> None:
        self._plans = _MOST

    def take(self, plans: float) -> bool:
        """For a call that has no plan. It may leave a debt."""
        self._plans = min(self._plans + _FOR_A_CALL, _MOST)
        if self._plans < 1:
            return False
        self._plans -= plans
        return True

    def count_reuse(self) -> None:
        self._plans += _FOR_A_PLAN_THAT_HOLDS

    def count_unchecked(self) -> None:
        """For a plan that saves nothing, although its reuse is counted."""
        self._plans = max(self._plans - 7, min(self._plans, 0))

    def count_native(self, values: int) -> None:
        """For the first tensor that a new plan makes."""
        self._plans += min(values / _VALUES_FOR_A_PLAN, 2)
