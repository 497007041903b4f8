"""Flatten a function, gradients and all, into one graph and compile it."""

import logging
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from medrobust.engine.tracing import recording

Flat = Callable[[Sequence[Tensor]], Sequence[Tensor]]
log = logging.getLogger(__name__)


class Compiled:
    """`function` for inputs of one shape, compiled at its first call and, on a GPU, replayed as a CUDA graph."""

    def __init__(self) -> None:
        self._graph: Flat | None = None
        self._failed = False

    def __call__(
        self, function: Flat, inputs: Sequence[Tensor], model: nn.Module, x: Tensor
    ) -> Sequence[Tensor] | None:
        """The outputs, or None if the function cannot be compiled here, as when there is no compiler."""
        if self._failed:
            return None
        if self._graph is not None:
            return self._run(self._graph, inputs)
        try:
            with warnings.catch_warnings(action="ignore"):
                graph = _compile(function, inputs, model, x)
                outputs = self._run(graph, inputs)
        except Exception as error:  # any real fault shows again, with its own traceback, in the uncompiled run
            log.info("Running uncompiled: %s", error)
            self._failed = True
            return None
        self._graph = graph
        return outputs

    @staticmethod
    def _run(graph: Flat, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            outputs = graph([tensor.detach() for tensor in inputs])
        # The next replay of a CUDA graph overwrites its outputs.
        return [output.clone() for output in outputs] if inputs[0].is_cuda else outputs


def _compile(function: Flat, inputs: Sequence[Tensor], model: nn.Module, x: Tensor) -> Flat:
    from torch.fx.experimental.proxy_tensor import make_fx

    # Fake tensors: tracing must not move batch-norm statistics, and must fail on a data-dependent branch.
    with recording(model, x):
        graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(
            [tensor.detach() for tensor in inputs]
        )
    graph.graph.set_codegen(
        torch.fx.graph.CodeGen()
    )  # plain arguments, with no packing code for the compiler to trip on
    graph.recompile()
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, mode="reduce-overhead" if x.is_cuda else None)
    return lambda tensors: compiled(*tensors)
