"""A smaller network that stands in for the real one over one region.

Units that keep their sign there are linear, so they fold into dense maps between the few that do not. What that
loses to rounding is kept as an uncertainty of the biases, so a proof about the stand-in is a proof about the network.
"""

from dataclasses import replace

import torch
from torch import Tensor

from medrobust.bounds.crown.backward import BackwardBounds
from medrobust.bounds.crown.intermediate import CHUNK, unstable_neurons
from medrobust.bounds.crown.patches import whole_field
from medrobust.bounds.graph.graph import Graph, Node
from medrobust.bounds.graph.linear_ops import Dense
from medrobust.bounds.graph.relaxations import Relaxation, dot
from medrobust.bounds.ibp import IntermediateBounds, interval_bound_propagation
from medrobust.oom import scaled_batch_size

_MOST_WEIGHTS = 3e7


class _Cut(Relaxation):
    """Stops the walk at the units that stay, and keeps their coefficients."""

    def __init__(self, inner: Relaxation, units: Tensor) -> None:
        self.inner, self.units, self.start = inner, units, inner.start

    def pull(self, coefficients: Tensor, parameters: Tensor | None) -> tuple[Tensor, Tensor]:
        self.kept = coefficients[0][:, self.units]
        return self.inner.pull(coefficients.index_fill(2, self.units, 0), None)


def condense(graph: Graph, boxes: IntermediateBounds) -> tuple[Graph, IntermediateBounds] | None:
    """`boxes` is for one region. None if the stand-in would be too large."""
    kept = {
        i: unstable_neurons(op, boxes, graph.nodes[i].inputs[0])[0].nonzero().squeeze(1)
        for i, op in graph.activations.items()
    }
    count = sum(map(len, kept.values()))
    if count * (graph.nodes[0].size + count / 2) > _MOST_WEIGHTS:
        return None
    nodes, renamed = [Node(None, (), (graph.nodes[0].size,))], {0: 0}
    origins: dict[int, tuple[int, Tensor]] = {}

    def add_dense(target: int, units: Tensor) -> None:
        weights, bias, error = _in_terms_of_kept(graph, boxes, target, units, kept)
        used = {renamed[i]: weight for i, weight in weights.items() if i in renamed and weight.any()} or {0: weights[0]}
        origins[len(nodes)] = target, units
        nodes.append(Node(Dense(tuple(used.values())), tuple(used), (len(units),), bias, bias.abs(), bias_error=error))

    for number, units in kept.items():
        if len(units):
            add_dense(graph.nodes[number].inputs[0], units)
            renamed[number] = len(nodes)
            nodes.append(Node(graph.activations[number], (len(nodes) - 1,), (len(units),)))
    add_dense(graph.output, torch.arange(graph.nodes[-1].size, device=graph.order.device))

    def inherit(new: IntermediateBounds, node: int) -> None:
        if node in origins:
            old, units = origins[node]
            new.narrow(node, boxes.lower[old][:, units], boxes.upper[old][:, units])

    condensed = replace(graph, nodes=tuple(nodes))
    return condensed, interval_bound_propagation(condensed, boxes.region, inherit)


def _in_terms_of_kept(
    graph: Graph, boxes: IntermediateBounds, target: int, units: Tensor, kept: dict[int, Tensor]
) -> tuple[dict[int, Tensor], Tensor, Tensor]:
    """Some units of `target` as a map of the input and the kept activations: weights by node, bias, and its error."""
    frame = whole_field(graph, target)
    # With parallel lines, a row and its negative have opposite coefficients, and differ only in their offsets.
    relaxed = BackwardBounds(graph, frame, boxes, sound=True, parallel=True)
    cuts = {number: _Cut(relaxation, kept[number]) for number, relaxation in relaxed.relaxations.items()}
    relaxed.relaxations.update(cuts)
    size = boxes.magnitude(0)[:, None]
    weights: dict[int, list[Tensor]] = {number: [] for number in (0, *cuts)}
    biases, errors = [], []
    for part in units.split(scaled_batch_size(CHUNK[units.device.type] // frame.size)):
        rows = size.new_zeros(1, len(part), graph.nodes[target].size).scatter_(2, part[None, :, None], 1.0)
        above = relaxed.finish(relaxed.begin(-rows))
        mirrored = [above.pending[0][0], *(cut.kept for cut in cuts.values())]
        below = relaxed.finish(relaxed.begin(rows))
        least, most = below.offset[0], -above.offset[0]
        error = (most - least).abs() / 2 + graph.roundoff * (
            least.abs() + most.abs() + dot(below.pending[0].abs(), size)[0]
        )
        for number, mirror in zip(weights, mirrored, strict=True):
            weight = cuts[number].kept if number else below.pending[0][0]
            weights[number].append(weight)
            # Zero, unless the library rounds a product differently from its negative.
            error = (
                error
                + 2 * (weight + mirror).abs() @ boxes.magnitude(number)[0, kept[number] if number else slice(None)]
            )
        biases.append((least + most) / 2)
        errors.append(error)
    return {number: torch.cat(parts) for number, parts in weights.items()}, torch.cat(biases), torch.cat(errors)
