"""Flatten a function, gradients and all, into one graph and compile it."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from medrobust.devices import autotuned
from medrobust.engine.fallback import fall_back
from medrobust.engine.pooling import GPU_DECOMPOSITIONS
from medrobust.engine.replaying import Flat
from medrobust.engine.tracing import recording


class Compiled:
    """A function of inputs of one shape, compiled at its first call. Where it cannot be, it runs as it is."""

    def __init__(self) -> None:
        self._graph: Flat | None = None
        self.has_failed = False

    def __call__(self, function: Flat, model: nn.Module, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """`inputs` begins with the images."""
        if not self.has_failed:
            try:
                if self._graph is not None:
                    return self._run(self._graph, inputs)
                with warnings.catch_warnings(action="ignore"), _cached_by_instruction_set():
                    self._graph = _compile(function, inputs, model)
                    return self._run(self._graph, inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # any real fault shows again, with its own traceback, in the uncompiled run
                fall_back("uncompiled", error)
                self.has_failed = True
        return function(inputs)

    @staticmethod
    def _run(graph: Flat, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # cuDNN takes seconds to time its kernels for each new shape, which only a compiled run repays.
        with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False), autotuned():
            return graph([tensor.detach() for tensor in inputs])


def _cached_by_instruction_set() -> Any:
    """PyTorch's disk cache would hand AVX-512 kernels to an AVX2 process, which then crashes or computes wrongly."""
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=config.cache_key_tag + torch.backends.cpu.get_cpu_capability())


def _compile(function: Flat, inputs: Sequence[Tensor], model: nn.Module) -> Flat:
    from torch.fx.experimental.proxy_tensor import make_fx

    x = inputs[0]
    # Fake tensors: tracing must not move batch-norm statistics, and must fail on a data-dependent branch.
    with recording(model, x):
        trace = make_fx(function, GPU_DECOMPOSITIONS if x.is_cuda else None, "fake", _allow_non_fake_inputs=True)
        graph = trace([tensor.detach() for tensor in inputs])
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default  # the compiler may choose another layout than the trace had
    graph.graph.set_codegen(torch.fx.graph.CodeGen())  # plain arguments, with no packing code to trip the compiler
    graph.recompile()
    compiled = torch.compile(graph, dynamic=False)
    return lambda tensors: compiled(*tensors)
