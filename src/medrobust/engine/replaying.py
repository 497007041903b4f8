"""CUDA graphs: a function's kernels, captured once and then launched together, with no Python between them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from medrobust.engine.fallback import fall_back
from medrobust.engine.tracing import UntraceableError, recording

Flat = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class GraphPool:
    """Memory that several graphs share. Each one's outputs hold only until another of them is replayed."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._first: torch.cuda.CUDAGraph | None = None

    def capture(self, work: Callable[[], Sequence[Tensor]]) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
        self._stream = self._stream or torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # "thread_local" lets a DataLoader's thread go on pinning memory.
            graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
            try:
                outputs = work()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        return graph, outputs


class Replay:
    """One function of inputs of one shape. Its first call warms it up, the second checks it, and the third captures it.

    Off a GPU, and for a function that waits for the device or does work on the host, it simply calls the function.
    """

    def __init__(self, pool: GraphPool | None = None) -> None:
        self._pool = pool or GraphPool()
        self._calls, self._is_refused = 0, False
        self._addresses: list[int] | None = None

    def __call__(
        self, function: Flat, batch: Sequence[Tensor], state: Sequence[Tensor], model: nn.Module
    ) -> Sequence[Tensor]:
        """`function([*batch, *state])`. `state` is read where it lies. The next replay overwrites the outputs."""
        inputs = [*batch, *state]
        self._calls += 1
        if self._is_refused or not inputs[0].is_cuda or self._calls == 1:
            return function(inputs)
        with torch.cuda.device(inputs[0].device):
            if self._calls == 2:
                return self._rehearse(function, inputs, model)
            if (addresses := [tensor.data_ptr() for tensor in state]) != self._addresses:
                self._batch = [tensor.clone() for tensor in batch]
                try:
                    self._graph, self._outputs = self._pool.capture(lambda: function([*self._batch, *state]))
                except RuntimeError as error:  # capturing runs no kernel, so nothing is half done
                    self._refuse(error)
                    return function(inputs)
                self._addresses = addresses
            for captured, tensor in zip(self._batch, batch, strict=True):
                captured.copy_(tensor)
            self._graph.replay()
        return self._outputs

    def _rehearse(self, function: Flat, inputs: Sequence[Tensor], model: nn.Module) -> Sequence[Tensor]:
        outputs = None
        try:
            with recording(model, inputs[0]), _refusing_waits():
                outputs = function(inputs)
        except UntraceableError as error:
            self._refuse(error)
        return function(inputs) if outputs is None else outputs

    def _refuse(self, error: Exception) -> None:
        fall_back("without CUDA graphs", error)
        self._is_refused = True


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """The block runs to its end. Then this raises if the host waited for the device, or drew random numbers."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            mode, random_state = torch.cuda.get_sync_debug_mode(), torch.get_rng_state()
            torch.cuda.set_sync_debug_mode("warn")
        except RuntimeError as error:
            raise UntraceableError(f"the device cannot report waits: {error}") from error
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise UntraceableError("the model waits for values from the device")
    if not torch.equal(random_state, torch.get_rng_state()):
        raise UntraceableError("the model draws random numbers on the host")
