"""Interval propagation: a box that holds each node's value. In a sound graph it is widened to cover rounding."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from medrobust.bounds.graph.graph import Graph
from medrobust.bounds.graph.relaxations import Activation, SigmoidLike
from medrobust.bounds.region import Region

_UNDERFLOW = 1e-100  # far above all that underflow can lose, and far below anything that matters


@dataclass
class IntermediateBounds:
    """Lists by node, of (B, size) tensors."""

    region: Region
    lower: list[Tensor] = field(default_factory=list)
    upper: list[Tensor] = field(default_factory=list)
    noise: list[Tensor] = field(default_factory=list)
    """Bounds the rounding error of carrying a unit coefficient from this node back to the nearest activations."""

    def __getitem__(self, rows: Tensor | slice) -> "IntermediateBounds":
        lower, upper, noise = ([box[rows] for box in boxes] for boxes in (self.lower, self.upper, self.noise))
        return IntermediateBounds(self.region[rows], lower, upper, noise)

    def magnitude(self, node: int) -> Tensor:
        return torch.maximum(-self.lower[node], self.upper[node])

    def narrow(self, node: int, lower: Tensor, upper: Tensor) -> None:
        """A bound that is NaN says nothing, and is passed over."""
        self.lower[node], self.upper[node] = self.lower[node].fmax(lower), self.upper[node].fmin(upper)


Refine = Callable[[IntermediateBounds, int], None]
"""May narrow the newest box, before later ones are computed from it."""


def interval_bound_propagation(graph: Graph, region: Region, refine: Refine | None = None) -> IntermediateBounds:
    boxes, roundoff = IntermediateBounds(region), graph.roundoff
    for number, node in enumerate(graph.nodes):
        noise = region.lower.new_zeros(1, 1).expand(len(region), node.size)
        if node.op is None or isinstance(node.op, Activation):
            lower, upper = region.lower, region.upper
            if node.op is not None:
                lower, upper = (node.op(ends[node.inputs[0]]) for ends in (boxes.lower, boxes.upper))
            if roundoff:
                floor = float(isinstance(node.op, SigmoidLike))
                lower, upper = lower - roundoff * (lower.abs() + floor), upper + roundoff * (upper.abs() + floor)
        else:
            middles = [(boxes.lower[i] + boxes.upper[i]) / 2 for i in node.inputs]
            radii = [boxes.upper[i] - middle for i, middle in zip(node.inputs, middles, strict=True)]
            middle, radius = graph.linear_part(node, middles), graph.linear_part(graph.absolute[number], radii)
            if roundoff:
                errors = [boxes.noise[i].add(boxes.magnitude(i), alpha=roundoff) for i in node.inputs]
                own = _UNDERFLOW + node.bias_error + (0 if node.bias_size is None else roundoff * node.bias_size)
                noise = graph.linear_part(graph.absolute[number], errors) + own
                radius = radius + noise
            # A layer may have run in 16 bits, whose sums would round a small radius away.
            middle = middle.to(noise.dtype) if node.bias is None else middle + node.bias
            lower, upper = middle - radius, middle + radius
        boxes.lower.append(lower)
        boxes.upper.append(upper)
        boxes.noise.append(noise)
        if node.larger_of:
            boxes.narrow(
                number, *(torch.maximum(*(ends[i] for i in node.larger_of)) for ends in (boxes.lower, boxes.upper))
            )
        if refine:
            refine(boxes, number)
    return boxes
