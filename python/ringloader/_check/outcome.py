"""A check returns what it found, as a phrase, or raises."""


class Failed(Exception):
    """Ringloader gave a wrong result, or the check could not tell a right one from a wrong one."""


class Skipped(Exception):
    """The machine lacks what the check needs."""
