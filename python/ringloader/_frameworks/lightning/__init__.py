"""The callback by which Lightning's `Trainer` resumes a `StatefulDataLoader` exactly.

Every `Trainer` loads this module through an entry point, also in a program that does not use
ringloader. So the callback has no hook for a batch, and imports the other modules only once the fit
loop has one of our loaders:

    progress  follows the loop, and says at any time from which moment a resume has to go on
    moment    is that moment, as a checkpoint stores it
    ranks     collects the moments of all ranks
    restart   sets the loop and its loaders to a moment
"""

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .progress import Progress

_KEY = "ringloader"  # In the checkpoint.
# The fit loop calls this method when it has built its loaders and is about to iterate over them.
# Lightning has no hook there, so a `_Fit` takes the method's place.
_METHOD = "_load_combined_loader_states"


def own_loader(loader: object) -> Any:
    """The `StatefulDataLoader` that this is, or whose state it offers as a wrapper. Else None."""
    kind = getattr(sys.modules.get("ringloader._stateful"), "StatefulDataLoader", ())
    candidates = [loader, *getattr(loader, "__dict__", {}).values()] if has_state(loader) else []
    return next((one for one in candidates if issubclass(type(one), kind)), None)


def has_state(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


class _Fit:
    """What is kept of one call of `Trainer.fit`."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self.saved: Any = None  # Our entry in the checkpoint that has been loaded.
        self.progress: Progress | None = None

    def __call__(self) -> None:
        self.release()
        if self.progress is not None:  # The loop has built its loaders again.
            self.saved = self.progress = None
        loop = self._loop
        if all(own_loader(loader) is None for loader in loop._combined_loader.flattened):
            self.saved = None
            getattr(type(loop), _METHOD)(loop)
            return
        from .progress import Progress
        from .restart import Restart

        self.progress = Progress(loop, Restart.if_due(loop, self.saved))

    def release(self) -> None:
        if self.progress is not None:
            self.progress.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Fit, (self._loop,)


def _fit_of(trainer: Any) -> _Fit:
    """A `Trainer` may hold the callback twice, so the callback itself keeps nothing."""
    fit: _Fit = vars(trainer.fit_loop).get(_METHOD) or _Fit(trainer.fit_loop)
    return fit


class _Hooks:
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and hasattr(trainer.fit_loop, _METHOD):  # It came with Lightning 2.2.
            setattr(trainer.fit_loop, _METHOD, _Fit(trainer.fit_loop))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            fit = _fit_of(trainer)
            fit.release()
            fit.saved, fit.progress = checkpoint.get(_KEY), None

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        fit = _fit_of(trainer)
        if fit.progress is not None and fit.progress.has_begun:
            checkpoint[_KEY] = checkpoint.get(_KEY) or fit.progress.store()
        elif fit.saved is not None:  # The loop has yet to take it up, or has failed to.
            checkpoint[_KEY] = fit.saved

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if (progress := _fit_of(trainer).progress) and progress.restart:
            progress.restart.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        _fit_of(trainer).release()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _fit_of(trainer).release()


@functools.cache
def _callback_class(package: str) -> type:
    """Each of Lightning's two packages has a `Callback` of its own."""
    members = {"__module__": __name__, "__reduce__": lambda _: (_callback, (package,))}
    return type("ResumeLoaders", (_Hooks, importlib.import_module(package).Callback), members)


def _callback(package: str) -> Any:
    return _callback_class(package)()


for_lightning = functools.partial(_callback, "lightning.pytorch")
for_pytorch_lightning = functools.partial(_callback, "pytorch_lightning")
