"""The open subdomains of a branch-and-bound search."""

import math
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

# Coefficients in one batch of domains.
BATCH = {"cpu": 2**21, "cuda": 2**26}

B = TypeVar("B", bound=tuple[Tensor, ...])
"""A named tuple of tensors, with one row for each domain."""


def pick(batch: B, index: Tensor | slice) -> B:
    return type(batch)(*(column[index] for column in batch))


def join(batches: Sequence[B]) -> B:
    return type(batches[0])(*map(torch.cat, zip(*batches, strict=True)))


class Brancher(Generic[B]):
    """One way of branching, and its stack of open domains.

    The search is depth first: every domain must be closed anyway, and this way few are open at once.
    """

    closed_bound = math.inf
    """The least sound bound among the domains closed so far."""
    gave_up = False
    """Whether some domain could be neither closed nor split."""

    def __init__(self, first: B) -> None:
        self.batches = [first]

    def step(self) -> tuple[Tensor, Tensor]:
        """Bound and split some open domains. Returns promising points, and the clause of each."""
        raise NotImplementedError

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
