"""A model's graph with its present weights, through which a bound can be differentiated.

The structure is read once. Each step watches one forward pass for what the layers have learned, and batch norm is
folded in with that pass's statistics.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medrobust.bounds.graph.builder import simplified
from medrobust.bounds.graph.graph import Graph
from medrobust.bounds.graph.linear_ops import Linear
from medrobust.bounds.graph.rules import LAYERS
from medrobust.bounds.graph.trace import UnboundableError, trace
from medrobust.engine import Network
from medrobust.models.folding import batch_norm_scale
from medrobust.models.operators import operator_name


class TrainableGraph:
    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self.first, builder = trace(model, x, as_classifier=True, to_train=True)
        """The graph with the weights that the model had when it was read."""
        self._nodes = [node.to(x.dtype) for node in builder.nodes]
        self._layers, self._refreshes = builder.layers, builder.refreshes

    def run(self, network: Network, x: Tensor) -> tuple[Tensor, Graph]:
        """The network's output, and the graph of the function that it computed. The graph proves nothing."""
        with _Watcher() as watcher:
            output = network(x)
        if len(watcher.layers) != self._layers:
            raise UnboundableError("A model that runs other layers in training than in evaluation cannot be bounded.")
        nodes = list(self._nodes)
        for number, (layer, refresh) in self._refreshes.items():
            if number < len(nodes):
                node, (weight, bias) = nodes[number], refresh(*watcher.layers[layer])
                assert isinstance(node.op, Linear)
                op = node.op if weight is None else replace(node.op, weights=(weight,))
                nodes[number] = replace(node, op=op, bias=None if bias is None else bias.expand(node.shape).flatten())
        return output, Graph(simplified(nodes), self.first.order, is_sound=False)


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[tuple[Tensor | None, ...]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if name == "batch_norm":
            return self._batch_norm(*args, **kwargs)
        if name in LAYERS:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            self._note(given["weight"], given.get("bias"))
        return func(*args, **kwargs)

    def _note(self, *learned: Tensor | None) -> None:
        self.layers.append(tuple(t if t is None or torch.is_grad_enabled() else t.detach() for t in learned))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """Written out, since the bound needs gradients through the statistics and PyTorch's kernel hides them."""
        x = input.movedim(1, -1)
        samples = x.flatten(0, -2).to(running_mean.dtype)
        mean = samples.mean(0) if training else running_mean
        centred = samples - mean
        variance = centred.square().mean(0) if training else running_var
        if training:
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(variance.detach() * (len(samples) / max(1, len(samples) - 1)), momentum)
        scale = batch_norm_scale(weight, variance, eps)
        self._note(mean, scale, bias)
        output = centred * scale if bias is None else torch.addcmul(bias, centred, scale)
        output = output.view(x.shape).movedim(-1, 1)
        return output.contiguous() if input.is_contiguous() else output
