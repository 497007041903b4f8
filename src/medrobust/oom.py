"""Going on in smaller batches when a GPU runs out of memory."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import torch

from medrobust.errors import InputError

R = TypeVar("R")

_MOST_HALVINGS = 12
_halvings = ContextVar("how often batches have been halved", default=0)


def scaled_batch_size(size: int) -> int:
    """The batch size to use in place of `size`."""
    return max(1, size >> _halvings.get())


def has_run_out() -> bool:
    """Whether this work has had to be retried with less memory."""
    return _halvings.get() > 0


class Backoff:
    """Runs work again with every batch size halved, for as long as memory runs out. It keeps what it learns.

    Call it with the work, or write the loop out: `while True: with backoff: return work()`.
    """

    def __init__(self) -> None:
        self._halvings, self._has_failed = _halvings.get(), False

    def __call__(self, work: Callable[[], R]) -> R:
        while True:
            with self:
                return work()

    def __enter__(self) -> None:
        if self._has_failed:  # only now that the exception is gone are the failed attempt's tensors free
            torch.cuda.empty_cache()
        self._token = _halvings.set(self._halvings)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        _halvings.reset(self._token)
        self._has_failed = isinstance(error, torch.OutOfMemoryError)
        if self._has_failed:
            if self._halvings >= _MOST_HALVINGS:
                raise InputError("The device has too little free memory for even one image at a time.") from None
            self._halvings += 1
        return self._has_failed
