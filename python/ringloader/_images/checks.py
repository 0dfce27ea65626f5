"""Compares the kernels with the installed libraries, before a batch depends on them.

The results are among the loader's findings, so its later workers do not repeat the work.
"""

import contextlib
import copy
import io
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from .. import _core
from .._random import states
from .._signals import IgnoringErrors, ordinary_errors
from .findings import Findings
from .pending import MODES, PassOrder
from .recognise import JITTERED, recognise
from .run import Run
from .steps import ColorJitter, RandomApply, Step

DIFFERS = "the kernels' result differs from the installed library's"
UNCHECKED = "the steps change too often to be checked"

_PASS_ORDERS: dict[str, PassOrder] = {
    "until Pillow 12.1": lambda width, height, new_width, new_height: False,
    "Pillow 12.2": lambda width, height, _, new_height: height > max(100 * width, new_height),
    "Pillow 13": lambda width, height, new_width, new_height: (
        height - new_height > max(0, 2 * (width - new_width))
    ),
}
# Sizes before and after, which lie on both sides of each limit in those rules, and well off them.
_RESIZES = [
    *[(3, 300, 2, 70), (3, 301, 2, 70), (3, 301, 5, 300), (3, 301, 2, 310), (301, 3, 70, 2)],
    *[(40, 50, 30, 30), (40, 51, 30, 30), (40, 45, 30, 30), (40, 90, 30, 30), (90, 40, 30, 30)],
    *[(20, 31, 30, 30), (20, 29, 30, 30), (20, 9, 30, 30), (40, 20, 30, 30), (500, 375, 341, 256)],
]
# With these factors many sums lie next to a whole number, where any other rounding shows.
_TELLING_FACTORS = [(0.6, -0.3), (1.1, 0.1), (1.2, 0.5)]
# Beyond the first few of each kind, checks get a share of the time, which they may take in advance.
_FREE_CHECKS, _SHARE_OF_TIME, _BORROWED = 6, 0.02, 0.5
_MOST_FACTS = 2000  # The loader keeps them all, and sends them to each worker in each epoch.
_LOW_LIMIT = 2**26  # Pillow's own is higher.


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A program with a low limit on pixels is not to be warned of images that it never had.
    Any other keeps its filters, since a change makes old warnings show again, in every thread."""
    if Image.MAX_IMAGE_PIXELS is None or Image.MAX_IMAGE_PIXELS >= _LOW_LIMIT:
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        yield


def _noise(width: int, height: int, channels: int = 3) -> Any:
    data = np.random.default_rng([width, height]).bytes(width * height * channels)
    image = Image.frombytes(MODES[channels], (width, height), data)
    image.info = {"dpi": (72, 72), "icc_profile": b"made up"}
    return image


def _made_up_images(step: Any) -> Iterator[Any]:
    """Some have the step's own size, or one side of it, at which many steps draw less."""
    yield from (_noise(61, 47), _noise(29, 53, 1), _noise(20, 71))
    if hasattr(step, "width") and hasattr(step, "height"):
        width, height = step.width, step.height
        yield from (_noise(width, height), _noise(width, height + 9, 1), _noise(width + 13, height))
        yield _noise(width + min(width, 150), height + min(height, 250))


def _variants(step: Step) -> Iterator[Step]:
    """The step, and copies that are sure to do what it does only now and then."""
    yield step
    if hasattr(step, "chance") and not isinstance(step, RandomApply):
        variant = copy.copy(step.original)
        variant.p = 1.0
        yield recognise(variant)
    for factor, hue in _TELLING_FACTORS if isinstance(step, ColorJitter) else ():
        variant = copy.copy(step.original)
        for name in JITTERED:
            if getattr(variant, name) is not None:
                setattr(variant, name, (hue, hue) if name == "hue" else (factor, factor))
        yield recognise(variant)


def _appearance(result: Any, given: Any) -> object:
    """All that a program can see of a result."""
    if isinstance(result, torch.Tensor):
        plain = result.as_subclass(torch.Tensor)
        values = plain.flatten().view(torch.uint8).numpy().tobytes()
        return type(result), plain.dtype, plain.shape, plain.stride(), values
    if result is given:  # It may be a file that has yet to be read.
        return None
    return type(result), result.mode, result.size, result.info, result.tobytes()


def _both_ways(run: Run, image: Any) -> tuple[Any, bool]:
    """The plain result, and whether the native one is the same. It draws as the plain way does."""
    before = states.capture(run.generators)
    expected, is_same = run.plainly(image), False
    after = states.capture(run.generators)
    try:
        states.restore(before)
        with _quietly(), IgnoringErrors():
            is_equal = _appearance(run.natively(image), image) == _appearance(expected, image)
            is_same = is_equal and not states.changed(after)
    finally:
        states.restore(after)
    return expected, is_same


def _agrees(run: Run, image: Any) -> bool:
    try:
        return _both_ways(run, image)[1]
    except ordinary_errors() as expected:  # The image may be too small for the step.
        try:
            run.natively(image)
        except ordinary_errors() as error:
            return type(error) is type(expected) and error.args == expected.args
        return False


def _find_pass_order() -> str | None:
    fitting = list(_PASS_ORDERS)
    for sizes in _RESIZES:
        image = _noise(*sizes[:2], channels=1)
        expected = image.resize(sizes[2:], Image.Resampling.BICUBIC).tobytes()
        pixels = _core.Pixels(image.tobytes(), image.width, image.height, 1)
        results = [
            _core.image_to_bytes(pixels, [(_core.RESIZE, *sizes[2:], 3, vertical_first)])
            for vertical_first in (False, True)
        ]
        fitting = [name for name in fitting if results[_PASS_ORDERS[name](*sizes)] == expected]
    return fitting[0] if fitting else None


def _decodes_alike(jpeg: _core.Jpeg | None, image: Any) -> bool:
    """It compares a region in the middle, whose edges lie within blocks."""
    left, top = image.width // 3, image.height // 3
    width, height = min(left + 1, 256), min(top + 1, 256)
    expected = image.crop((left, top, left + width, top + height)).tobytes()
    region = [(_core.CROP, left, top, width, height)]
    return jpeg is not None and _core.image_to_bytes(jpeg, region) == expected


def _made_up_jpegs_agree() -> bool:
    for channels, subsampling in [(1, 0), (3, 0), (3, 1), (3, 2)]:
        file = io.BytesIO()
        _noise(99, 75, channels).save(file, "JPEG", quality=90, subsampling=subsampling)
        if not _decodes_alike(_core.Jpeg.open(file.getvalue()), Image.open(file).convert("RGB")):
            return False
    return True


class Checks:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._paid_at = 0.0  # When the checks so far will have taken only their share of the time.
        self.has_new_failure = False  # Plans that hold the step have to be made again.

    def can_afford(self, what: str) -> bool:
        """A program that has new settings for each sample must not be slowed by their checks."""
        kind, facts = what.partition("(")[0], list(self._findings.facts)
        if self._paid_at <= time.monotonic() + _BORROWED and len(facts) < _MOST_FACTS:
            return True
        alike = [key for key in facts if key[0] == "check" and key[1].startswith(kind)]
        return len(alike) < _FREE_CHECKS

    @contextlib.contextmanager
    def _paying(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._paid_at = max(self._paid_at, start) + (time.monotonic() - start) / _SHARE_OF_TIME

    def result(self, what: str) -> Any:
        """None if it has not been checked."""
        return self._findings.facts.get(("check", what))

    def _record(self, what: str, result: object) -> None:
        self._findings.add(("check", what), result)

    def has_failed(self, step: Step) -> bool:
        return any(self.result(repr(part)) is False for part in step.parts())

    def pass_order(self) -> PassOrder | None:
        if self.result("pass order") is None:
            self._record("pass order", _find_pass_order() or False)
        return _PASS_ORDERS.get(self.result("pass order"))

    def probe(self, run: Run) -> str | None:
        """Tries each part of the run on made-up images. Returns why it cannot be used, or None."""
        parts = [part for step in run.steps for part in step.parts()]
        for part in [*parts, *filter(None, [run.conversion])]:
            what = repr(part)
            if self.result(what) is None:
                if not self.can_afford(what):
                    return UNCHECKED
                with self._paying():
                    self._record(what, self._probe_part(run, part))
                self.has_new_failure |= not self.result(what)
            if not self.result(what):
                return DIFFERS
        return None

    def _probe_part(self, run: Run, part: Any) -> bool:
        if isinstance(part, Step):
            probes = [Run([variant], None, run.draws) for variant in _variants(part)]
        else:
            probes, part = [Run([], part, run.draws)], None
        images = list(_made_up_images(part))
        for probe in probes:
            probe.pass_order = run.pass_order
        with _quietly(), states.preserved(run.generators):
            return all(_agrees(probe, image) for probe in probes for image in images)

    def try_on(self, run: Run, image: Any) -> Any:
        """Gives the run's first real sample, which is computed both ways."""
        with self._paying():
            expected, is_same = _both_ways(run, image)
        self._record(run.describe(), is_same)
        return expected

    def try_decoder(self, jpeg: _core.Jpeg, image: Any) -> None:
        """`image` is what the dataset's own loader has made of that file."""
        is_same = False
        with _quietly(), IgnoringErrors():
            is_same = image.mode == "RGB" and _made_up_jpegs_agree() and _decodes_alike(jpeg, image)
        self._record("decoder", is_same)
