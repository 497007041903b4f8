"""Working as one of several processes that torchrun started.

Every process makes the same calls in the same order. Outside `distributed`, each function here is the plain one.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from medrobust.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

_LONGEST_WAIT = timedelta(days=7)  # a proof may take hours, and torchrun notices a dead process by itself
_objects: ContextVar[Any] = ContextVar("the process group for Python objects", default=None)


@contextmanager
def distributed() -> Iterator[None]:
    """Under torchrun, all processes share each `train` and `audit` in this block. Otherwise it does nothing.

    Returns:
        A context manager.
    """
    is_ours = dist.is_available() and not dist.is_initialized()
    if world_size() > 1 or not dist.is_available() or (is_ours and "TORCHELASTIC_RUN_ID" not in os.environ):
        yield
        return
    if is_ours:
        if gpus := torch.cuda.device_count():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_LONGEST_WAIT)
    token = _objects.set(dist.new_group(backend="gloo", timeout=_LONGEST_WAIT))
    try:
        yield
    finally:
        group = _objects.get()
        _objects.reset(token)
        dist.destroy_process_group(None if is_ours else group)


def world_size() -> int:
    return 1 if _objects.get() is None else dist.get_world_size()


def rank() -> int:
    return 0 if _objects.get() is None else dist.get_rank()


def own_rows(rows: int) -> slice:
    """This process's part of a batch."""
    return slice(rows * rank() // world_size(), rows * (rank() + 1) // world_size())


@contextmanager
def all_gather() -> Iterator[list[Any]]:
    """In the block each process works alone, and appends its results to the list. No result may be on a GPU.

    After the block the list holds the results of all, in the order of their ranks; or all raise the same error.
    """
    results: list[Any] = []
    if world_size() == 1:
        yield results
        return
    group, error = _objects.get(), None
    outcomes: list[Any] = [None] * world_size()
    token = _objects.set(None)  # the others are not here to take part
    try:
        yield results
    except (InputError, OSError) as raised:
        error = raised
    finally:
        _objects.reset(token)
    dist.all_gather_object(outcomes, (results, error), group)
    outcomes[rank()] = results, error  # not copies, so the error keeps its traceback
    for _, error in outcomes:
        if error:
            raise error
    results[:] = [result for theirs, _ in outcomes for result in theirs]


def map_over_ranks(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map`, with each item done by one process. All get every result, or the same error."""
    for start in range(0, len(items), world_size()):
        own = start + rank()
        with all_gather() as results:
            if own < len(items):
                results.append(work(items[own]))
        yield from results


def rank_zero_only(function: Callable[P, R]) -> Callable[P, R]:
    """Only the first process runs it, and all get its result. So only that process needs to see the run's folder."""

    @wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> R:
        is_first = rank() == 0
        with all_gather() as results:
            if is_first:
                results.append(function(*arguments, **keywords))
        return results[0]  # type: ignore[no-any-return]

    return wrapper


def require_same(what: str, value: object) -> None:
    if any(other != value for other in list(map_over_ranks(lambda _: value, range(world_size())))):
        raise InputError(
            f"The {world_size()} processes were given different {what}. Each needs the same command and files."
        )


def all_reduce(tensors: Sequence[Tensor], weight: float) -> None:
    """In place: each becomes the sum over the processes of `weight` times their own."""
    if world_size() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors]).mul_(weight)
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))
