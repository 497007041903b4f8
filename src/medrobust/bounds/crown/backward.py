"""CROWN's backward pass (Zhang et al., 2018, arXiv:1811.00866): from a node to the input, through linear relaxations.

In float64 every step is charged for its rounding, and the result is a sound lower bound. In float32 it only serves
the search for good parameters: the slopes α, and the multipliers β of ReLU splits.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.bounds.crown.patches import Patches, ReceptiveField
from medrobust.bounds.graph import Graph, moved
from medrobust.bounds.graph.linear_ops import Convolution, Dense, Linear
from medrobust.bounds.graph.relaxations import Box, Relaxation, ReLU, dot
from medrobust.bounds.region import IntermediateBounds


class LinearBound(NamedTuple):
    """A linear lower bound: spec · target ≥ `offset` + Σ `weights[i]` · (the value of node i)."""

    weights: dict[int, Tensor]
    offset: Tensor


class BackwardBounds:
    """The linear relaxation of a node's receptive field, over given intermediate bounds, at given sites.

    `sound` chooses float64 with rounding charged. `sides` holds each activation's ReLU splits, as `Box.side` does.
    """

    def __init__(
        self,
        graph: Graph,
        field: ReceptiveField,
        boxes: IntermediateBounds,
        sites: Tensor | None = None,
        *,
        sound: bool,
        parallel: bool = False,
        sides: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.field, self.graph = field, graph if sound else graph.fp32
        patches, dtype = Patches(graph, field, sites), boxes.lower[0].dtype if self.graph is graph else torch.float32
        sound, self._roundoff = self.graph.is_sound, self.graph.roundoff

        def cut(node: int, values: Tensor) -> Tensor:
            return patches.cut(node, values).to(dtype)[:, None]

        is_shared = len(boxes.region) == 1 and not field.is_local
        self.region = boxes.region.mapped(
            lambda values: cut(0, values)[:, 0], slice(1) if is_shared else patches.images
        )
        self._noise = cut(field.target, boxes.noise[field.target]) if sound else None
        self._biases = {i: cut(i, b[None]) for i in field.windows if (b := self.graph.nodes[i].bias) is not None}
        self._masks: dict[int, Tensor] = {}
        self.relaxations: dict[int, Relaxation] = {}
        for number in reversed(field.windows):
            node = graph.nodes[number]
            if number in graph.activations:
                source, op = node.inputs[0], graph.activations[number]
                # Node `number` has its source's shape, but its own window.
                lower, upper = cut(number, boxes.lower[source]), cut(number, boxes.upper[source])
                rounding = None
                if sound:
                    size = torch.maximum(-lower, upper) + float(not op.is_piecewise_linear)
                    rounding = cut(number, boxes.noise[source]).add(size, alpha=graph.roundoff)
                side = sides[number].to(dtype)[:, None] if sides and op.is_piecewise_linear else None
                self.relaxations[number] = op.relax(Box(lower, upper, rounding, side), parallel=parallel)
            elif isinstance(node.op, Convolution) and self._needs_mask(node.inputs[0]):
                inside = patches.inside(node.inputs[0])
                if inside is not None:
                    self._masks[node.inputs[0]] = inside.to(dtype)[:, None]
        # The nodes after the last activation, and the others but the input, each latest first.
        self._head = [i for i in field.windows if i > max(self.relaxations, default=0)]
        self._body = list(field.windows)[len(self._head) : -1]

    def joined(self, name: str) -> Tensor:
        """The relaxations' `start`, `least` or `most`, side by side."""
        values = [getattr(relaxation, name) for relaxation in self.relaxations.values()]
        return torch.cat(values, -1) if values else self.region.lower.new_zeros(1, 1, 0)

    def by_node(self, parameters: Tensor) -> dict[int, Tensor]:
        sizes = [relaxation.start.shape[-1] for relaxation in self.relaxations.values()]
        return dict(zip(self.relaxations, parameters.split(sizes, -1), strict=False))

    def begin(self, spec: Tensor, collected: dict[int, Tensor] | None = None) -> LinearBound:
        """The backward pass of a spec matrix, from the target to the last activation. No parameter affects it."""
        offset = spec.new_zeros(spec.shape[:2]) if self._noise is None else -dot(spec.abs(), self._noise)
        return self._backward(LinearBound({self.field.target: spec}, offset), self._head, {}, collected)

    def finish(
        self, begun: LinearBound, parameters: Tensor | None = None, collected: dict[int, Tensor] | None = None
    ) -> LinearBound:
        """The rest of the backward pass, to the input. `collected` collects the coefficients at each node."""
        return self._backward(begun, self._body, {} if parameters is None else self.by_node(parameters), collected)

    def minimum(self, finished: LinearBound, *, overwrite: bool = False) -> Tensor:
        coefficients = finished.weights[0] * self._masks[0] if 0 in self._masks else finished.weights[0]
        return finished.offset + self.region.minimum(coefficients, self._roundoff, overwrite=overwrite)

    def bound(self, spec: Tensor, parameters: Tensor | None = None) -> Tensor:
        """(B, S). Parameters found in float32 are brought into range first."""
        if parameters is not None:
            parameters = parameters.to(spec.dtype).nan_to_num(0, 0, 0).clamp(self.joined("least"), self.joined("most"))
        return self.estimate(spec, parameters).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def estimate(self, spec: Tensor, parameters: Tensor | None) -> Tensor:
        """For parameters that are taken to be in range."""
        return self.minimum(self.finish(self.begin(spec), parameters), overwrite=bool(self.relaxations))

    def forward(
        self, finished: LinearBound, gradient: Tensor | None = None, *, to_target: bool = False
    ) -> dict[int, Tensor]:
        """Each node's value under the last backward pass's lines, at its worst input. Also fills `gradient`."""
        values = {0: self.region.minimiser(finished.weights[0].to(finished.offset.dtype))}
        gradients = {} if gradient is None else self.by_node(gradient)
        shape = values[0].shape[:2]
        for number in reversed(self._head + self._body if to_target else self._body):
            node, needed = self.graph.nodes[number], self.field.footprints[number]
            inputs = [moved(self._maps(values[i], i), self.field.windows[i], needed) for i in node.inputs]
            if isinstance(node.op, Linear):
                value = node.op.apply(inputs).reshape(*shape, -1)
                value = value + self._biases[number] if number in self._biases else value
            else:
                value = self.relaxations[number].forward(inputs[0].reshape(*shape, -1), gradients.get(number))
            values[number] = value * self._masks[number] if number in self._masks else value
        return values

    def _backward(
        self, start: LinearBound, numbers: list[int], parameters: dict[int, Tensor], collected: dict[int, Tensor] | None
    ) -> LinearBound:
        weights, offset = dict(start.weights), start.offset
        for number in numbers:
            node, coefficients = self.graph.nodes[number], weights.pop(number).to(offset.dtype)
            if number in self._masks:
                coefficients = coefficients * self._masks[number]
            if collected is not None:
                collected[number] = coefficients
            if isinstance(node.op, Linear):
                shaped = coefficients if isinstance(node.op, Dense) else self._maps(coefficients, number)
                on_inputs = node.op.transpose(shaped)
                if number in self._biases:
                    offset = offset + dot(coefficients, self._biases[number])
            else:
                on_input, gained = self.relaxations[number].backward(coefficients, parameters.get(number))
                on_inputs, offset = [self._maps(on_input, number)], offset + gained
            for source, share in zip(node.inputs, on_inputs, strict=True):
                share = moved(share, self.field.footprints[number], self.field.windows[source])
                share = share.reshape(*offset.shape, -1)
                weights[source] = weights[source] + share if source in weights else share
        return LinearBound(weights, offset)

    def _needs_mask(self, number: int) -> bool:
        """Padding is zero, not a neuron. For a ReLU, or an input box, the box [0, 0] says that without a mask."""
        op = self.graph.nodes[number].op
        return self.region.ball is not None if op is None else not (isinstance(op, ReLU) and op.leak == 0)

    def _maps(self, values: Tensor, node: int) -> Tensor:
        return values.reshape(-1, *self.field.shapes[node])


SlopePredictor = Callable[[BackwardBounds, Tensor], Tensor]
"""(a relaxed network, a spec matrix on its output) -> parameters for its relaxations."""
