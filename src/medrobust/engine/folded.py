"""A model's inference graph, with the rewrites that need to see more than one operator."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from medrobust.engine.rewrites import packed, rewritten
from medrobust.engine.tracing import UntraceableError, recording, state
from medrobust.models.folding import fold_batch_norm

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv2d.default, aten.conv2d.padding)


@dataclass(frozen=True)
class _Fold:
    """The graph inputs of a convolution and of the batch norm after it, in `fold_batch_norm`'s order."""

    inputs: tuple[str | None, ...]
    eps: float


class FoldedGraph:
    """For any batch size. It holds no weights: `weights` reads them from the model as it is now."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        sample = torch.cat([x[:1], x[-1:]]).detach()
        with recording(model, x):
            with torch.no_grad():
                expected = model(sample)
            program = _export(model, sample)
        self._module = program.graph_module
        self._constants: dict[str, Any] = dict(program.constants)
        self._sources = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if spec.target}

        graph = self._module.graph
        for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            graph.erase_node(node)  # it pins the type and layout of the trace
        self._folds = [fold for node in list(graph.nodes) if (fold := self._fold(node))]
        self._kernels = [n.args[1].name for n in graph.nodes if n.target in _CONVOLUTIONS and self._owns(n.args[1])]
        for node in graph.find_nodes(op="call_function", target=aten.max_pool2d.default):
            _pool_before_relu(node)
        self._module.recompile()

        with torch.no_grad():
            found = rewritten(partial(self, self.weights(model, None)), None)(sample)
        if not torch.allclose(found, expected, rtol=0, atol=1e-3 * float(expected.abs().max())):
            raise UntraceableError("the graph and the model disagree")

    def __call__(self, weights: list[Tensor], x: Tensor) -> Tensor:
        output: Tensor = self._module(*weights, x)[0]
        return output

    @torch.no_grad()
    def weights(self, model: nn.Module, half: torch.dtype | None) -> list[Tensor]:
        live = self._constants | state(model)
        values = {name: live[source].detach() for name, source in self._sources.items()}
        for fold in self._folds:
            tensors: list[Any] = [name and values[name] for name in fold.inputs]
            weight, bias = fold_batch_norm(*tensors, eps=fold.eps)  # type: ignore[misc]
            values[str(fold.inputs[0])], values[str(fold.inputs[4])] = packed(weight, half), bias.to(half or bias.dtype)
        for name in self._kernels:
            values[name] = packed(values[name], half)
        return list(values.values())

    def _owns(self, node: Any) -> bool:
        """Whether this is a weight that only one operator reads, so that its value can be swapped."""
        return node is None or (node.name in self._sources and len(node.users) == 1)

    def _fold(self, norm: Any) -> _Fold | None:
        if norm.target != aten.batch_norm.default:
            return None
        conv, gain, shift, mean, variance, training, _, eps, _ = norm.args
        if training or conv.target not in _CONVOLUTIONS or len(conv.users) > 1:
            return None
        x, weight, bias = (*conv.args, None)[:3]
        inputs = (weight, bias, gain, shift, mean, variance)
        if not all(map(self._owns, inputs)):
            return None
        conv.args = (x, weight, mean, *conv.args[3:])  # the mean's slot carries the folded bias
        norm.replace_all_uses_with(conv)
        norm.graph.erase_node(norm)
        return _Fold(tuple(node and node.name for node in inputs), eps)


def _export(model: nn.Module, sample: Tensor) -> torch.export.ExportedProgram:
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        return torch.export.export(model, (sample,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    finally:  # exporting swaps the model's lists and dictionaries for copies
        for live, before in attributes:
            live.update(before)


def _pool_before_relu(pool: fx.Node) -> None:
    """The two commute, and after pooling there are fewer values."""
    relu: Any = pool.args[0]
    if relu.target not in (aten.relu.default, aten.relu_.default) or len(relu.users) + len(relu.args[0].users) > 2:
        return
    pool.replace_all_uses_with(relu)
    pool.replace_input_with(relu, relu.args[0])
    relu.args = (pool,)
    pool.append(relu)
