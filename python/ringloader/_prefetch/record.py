"""What every loader keeps about loading ahead. The rest is imported only if the option is on."""

import collections
import warnings


class PrefetchRecord:
    """How `prefetch_next_epoch` has fared with one loader."""

    def __init__(self) -> None:
        self.is_on = True
        self.skips = collections.Counter[str]()  # Why nothing was loaded ahead, or it was dropped.

    def skip(self, reason: str) -> None:
        self.skips[reason] += 1

    def give_up(self, reason: str) -> None:
        self.is_on = False
        self.skip(reason)
        warnings.warn(
            f"prefetch_next_epoch is now off for this loader, because {reason}. Each epoch now "
            "waits for its first batch.",
            stacklevel=2,
        )
