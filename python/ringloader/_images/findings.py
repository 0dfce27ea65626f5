"""What a loader has found out about its image steps. Its workers add to it, and start from it."""

import os
import sys
from typing import Any

SWITCH = "RINGLOADER_IMAGE_STEPS"
DECODING = "JPEG decoding"

# The keys are ("check", what was checked), with its result, and ("ran", a step's name, why it did
# not run natively or None).
Facts = dict[tuple[Any, ...], Any]


ImageSteps = tuple[tuple[str, str | None], ...]


def is_switched_on() -> bool:
    return os.environ.get(SWITCH) != "0"


class Findings:
    def __init__(self) -> None:
        self.facts: Facts = {}
        self.news: Facts = {}  # The facts that the loader has yet to hear of.

    def add(self, key: tuple[Any, ...], value: Any = None) -> None:
        if key not in self.facts:
            self.facts[key] = self.news[key] = value

    def note(self, name: str, reason: str | None = None) -> None:
        self.add(("ran", name, reason))

    def begin_epoch(self, loaders: Facts) -> None:
        """News gets lost with a batch that nobody takes, so what the loader lacks is sent again."""
        self.news = {key: value for key, value in self.facts.items() if key not in loaders}
        self.facts.update(loaders)

    def take_news(self) -> Facts:
        news, self.news = self.news, {}
        return news


def steps_in(facts: Facts) -> ImageSteps:
    """Each step that has run, with None or with the reason why it did not run natively."""
    if not (facts or is_switched_on()) and "torchvision" in sys.modules:
        return (("Compose", f"{SWITCH}=0 has switched the kernels off"),)
    return tuple((key[1], key[2]) for key in list(facts) if key[0] == "ran")


def describe_steps(steps: ImageSteps) -> tuple[list[str], list[str]]:
    """A line on those that have run natively, if any have, and a line for each reason why not."""
    names: dict[str | None, list[str]] = {}
    for name, reason in steps:
        names.setdefault(reason, []).append(name)
    native = names.pop(None, [])
    native = [f"{name} by libjpeg-turbo" if name == DECODING else name for name in native]
    others = [f"{', '.join(found)}: {reason}" for reason, found in names.items()]
    return [", ".join(native)] * bool(native), others
