"""Doing an audit's work in blocks of images, so that it can be resumed, shared out and retried with less memory.

Blocks are numbered in the order in which the stages ask for them. Each is done once, by one process, with a seed that
comes from its number. So neither an interruption nor the number of processes changes what an audit finds.
"""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from medrobust import parallel
from medrobust.auditing.journal import Journal, JournalEntry
from medrobust.auditing.state import Array, Record
from medrobust.devices import derived_seed, seeded
from medrobust.oom import Backoff

R = TypeVar("R")

# Few batches in a block share out well. Many keep the batches full as images drop out.
_BATCHES_PER_BLOCK = (2, 16)
_BLOCKS = 16


def split(rows: Array, size: int) -> list[Array]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@dataclass
class BlockExecutor:
    journal: Journal
    seed: int
    device: torch.device
    batch_size: int
    backoff: Backoff = field(default_factory=Backoff)
    _blocks_so_far = 0

    def blocks(self, rows: Array) -> list[Array]:
        batches = np.clip(len(rows) // (_BLOCKS * self.batch_size), *_BATCHES_PER_BLOCK)
        return split(rows, self.batch_size * int(batches))

    def map(self, work: Callable[[Array], Record], blocks: Sequence[Array]) -> Generator[Record, None, list[Any]]:
        """Yield each block's record, from the journal if it is there, and return the records' values."""
        first, values = self._blocks_so_far, list[Any]()
        self._blocks_so_far += len(blocks)
        while (done := len(values)) < len(blocks):
            if saved := self.journal.replay(first + done, blocks[done]):
                entries = [saved]
            else:
                own = done + parallel.rank()
                with parallel.all_gather() as entries:
                    if own < len(blocks):
                        entries.append(self._run(work, blocks[own], first + own))
                self.journal.write(first + done, entries)
            for entry in entries:
                values.append(entry.record.value)
                yield entry.record
        return values

    def values(self, work: Callable[[Array], R], blocks: Sequence[Array]) -> list[R]:
        """For work that has nothing to merge."""
        return [record.value for record in self.map(lambda rows: Record(value=work(rows)), blocks)]

    def once(self, work: Callable[[], R]) -> R:
        """For a measurement that all processes, and a resumed audit, must agree on."""
        return self.values(lambda _: work(), [np.arange(0)])[0]

    def _run(self, work: Callable[[Array], Record], rows: Array, number: int) -> JournalEntry:
        started = time.perf_counter()
        with seeded(derived_seed(self.seed, number), self.device):
            while True:
                with self.backoff:
                    return JournalEntry(work(rows), rows, time.perf_counter() - started)
