"""Finds a change to a dataset that persistent workers have not seen.

Torch's persistent workers keep the old dataset too, so this only serves a warning, and must not
hold up the epoch.
"""

from collections.abc import Callable

from .._job.watcher import Hashes, outline


class StalenessCheck:
    """An attribute that a worker's copy changes too is scratch, such as a file that is opened on
    first use, or a transform's last draw. The loop changes those just by looking at a sample."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self._sent = outline(dataset).hashes

    def stale_attribute(self, ask: Callable[[Hashes], list[dict[str, bool] | None]]) -> str | None:
        """`ask` returns what each worker's `Watcher.compare` gives."""
        now = outline(self._dataset)
        hashes, sent = now.hashes, self._sent
        changed = {
            path: hashes[path] for path in sent if hashes.get(path, sent[path]) != sent[path]
        }
        for part in now.shared_memory if changed else ():  # The workers see those edits.
            if changed.pop(part.pattern, None):
                del sent[part.pattern]
        if not changed:
            return None
        answers = [answer or {} for answer in ask(changed)]
        for path in reversed(changed):  # The innermost says most.
            if not all(path in answer for answer in answers):
                del sent[path]
            elif any(answer[path] for answer in answers):
                return path
        return None
