"""Finds a change to a dataset that persistent workers have not seen."""

from collections.abc import Callable

from .._job.fingerprint import Fingerprint, fingerprint


class StalenessCheck:
    """An attribute that a worker's copy changes too is scratch, such as a file that is opened on
    first use, or a transform's last draw. The loop changes those just by looking at a sample."""

    def __init__(self, dataset: object, forked: bool) -> None:
        """Spawned workers are sent the in-place edits of tensors, and forked ones are not."""
        self._dataset, self._forked = dataset, forked
        self._sent = fingerprint(dataset, edits_count=forked)

    def stale_attribute(
        self, ask: Callable[[Fingerprint], list[dict[str, bool] | None]]
    ) -> str | None:
        """`ask` returns what each worker's `Watcher.compare` gives."""
        now = fingerprint(self._dataset, edits_count=self._forked)
        changed = {
            path: now[path] for path in self._sent if path in now and now[path] != self._sent[path]
        }
        if not changed:
            return None
        answers = [answer or {} for answer in ask(changed)]
        for path in reversed(changed):  # The innermost says most.
            if not all(path in answer for answer in answers):
                del self._sent[path]
            elif any(answer[path] for answer in answers):
                return path
        return None
