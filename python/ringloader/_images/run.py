"""A run: known steps that follow each other, and that become one call of the engine."""

from collections.abc import Callable, Sequence
from typing import Any

from .._random import states
from .conversion import Conversion
from .draws import Draws
from .pending import PassOrder, PendingImage
from .rows import Rows
from .steps import Step, apply_all


class Run:
    """Its steps work on a PIL image, and its conversion, if it has one, then makes a tensor."""

    def __init__(self, steps: Sequence[Step], conversion: Conversion | None, draws: Draws) -> None:
        self.steps, self.conversion, self.draws = steps, conversion, draws
        self.transforms: list[Callable[[Any], Any]] = [step.original for step in steps]
        self.transforms += conversion.transforms if conversion else []
        used = {name for step in steps for part in step.parts() for name in part.draws_from}
        self.generators = {
            name: generator
            for name, generator in states.global_generators().items()
            if name in used
        }
        self.pass_order: PassOrder | None = None

    def describe(self) -> str:
        """Runs with the same description give the same results."""
        return f"{self.steps} {self.conversion}"

    def plainly(self, value: Any) -> Any:
        for transform in self.transforms:
            value = transform(value)
        return value

    def natively(self, source: Any, pixels: Any = None, rows: Rows | None = None) -> Any:
        """`source` and `pixels` are those of a `PendingImage`."""
        image = PendingImage(source, pixels, self.pass_order)
        apply_all(self.steps, image, self.draws)
        if self.conversion is None:
            return image.to_image()
        return self.conversion.convert(image, rows)
