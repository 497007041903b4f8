"""Doing an audit's work in blocks of images, so that it can be resumed, shared out and retried with less memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from medrobust.auditing.journal import Journal
from medrobust.auditing.state import AuditState
from medrobust.oom import Backoff

R = TypeVar("R")

# Few batches in a block share out well. Many keep the batches full as images drop out.
_BATCHES_PER_BLOCK = (2, 16)
_BLOCKS = 16


def blocks_of(rows: NDArray[Any], batch_size: int) -> list[NDArray[Any]]:
    size = batch_size * int(np.clip(len(rows) // (_BLOCKS * batch_size), *_BATCHES_PER_BLOCK))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@dataclass
class BlockExecutor:
    """A piece may change what `findings` says of its own images, and nothing else. The rest it has to return."""

    findings: AuditState
    journal: Journal
    backoff: Backoff
    batch_size: int

    def each(self, work: Callable[[NDArray[Any]], R], blocks: Sequence[NDArray[Any]]) -> list[R]:
        def piece(rows: NDArray[Any]) -> tuple[R, dict[str, Any]]:
            with self.findings.changes_to(rows) as changes:
                result = self.backoff(lambda: work(rows))
            return result, changes

        results = []
        for rows, (result, changes) in zip(blocks, self.journal.each(piece, blocks), strict=True):
            self.findings.apply(rows, changes)
            results.append(result)
        return results

    def over(self, rows: NDArray[Any], work: Callable[[NDArray[Any]], R]) -> list[R]:
        return self.each(work, blocks_of(rows, self.batch_size))

    def once(self, work: Callable[[], R], rows: Sequence[int] | NDArray[Any] = ()) -> R:
        return self.each(lambda _: work(), [np.asarray(rows, int)])[0]
