"""The open parts of a branch-and-bound search."""

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

# Coefficients in one batch of domains.
BATCH = {"cpu": 2**21, "cuda": 2**26}

B = TypeVar("B", bound=tuple[Tensor, ...])
"""A named tuple of tensors, with one row for each domain."""


def pick(batch: B, rows: Tensor | slice) -> B:
    return type(batch)(*(column[rows] for column in batch))


def join(batches: Sequence[B]) -> B:
    return type(batches[0])(*map(torch.cat, zip(*batches, strict=True)))


class Stack(Generic[B]):
    """Depth first: every domain must be closed anyway, and this way few are open at once."""

    def __init__(self, first: B) -> None:
        self.batches = [first]

    def __len__(self) -> int:
        return sum(len(batch[0]) for batch in self.batches)

    def push(self, batch: B) -> None:
        if len(batch[0]):
            self.batches.append(batch)

    def pop(self, count: int) -> B:
        taken = []
        while self.batches and count > 0:
            batch = self.batches.pop()
            if len(batch[0]) > count:
                self.batches.append(pick(batch, slice(-count)))
            taken.append(pick(batch, slice(-count, None)))
            count -= len(taken[-1][0])
        return join(taken[::-1])


class Search(Protocol):
    """One way of branching."""

    closed_bound: float
    """The least sound bound among the domains closed so far."""
    gave_up: bool
    """Whether some domain could be neither closed nor split."""

    def __len__(self) -> int:
        """The number of open domains."""

    def step(self) -> tuple[Tensor, Tensor]:
        """Work on some open domains. Returns promising points, and the clause of each."""
