"""Pruning stable neurons: a smaller network that equals the real one over one region.

Stable neurons are linear there, so they fold into dense maps between the unstable ones. What that loses to rounding
is kept as an uncertainty of the biases, so a proof about the pruned network is a proof about the real one.
"""

from dataclasses import replace

import torch
from torch import Tensor

from medrobust.bounds.crown.backward import BackwardBounds
from medrobust.bounds.crown.intermediate import unstable_neurons
from medrobust.bounds.crown.patches import whole_field
from medrobust.bounds.crown.tighten import CHUNK
from medrobust.bounds.graph import Dense, Graph, Node
from medrobust.bounds.graph.relaxations import Relaxation, dot
from medrobust.bounds.ibp import interval_bound_propagation
from medrobust.bounds.region import IntermediateBounds
from medrobust.oom import scaled_batch_size

_MOST_WEIGHTS = 3e7


class _Cut(Relaxation):
    """Stops the backward pass at the unstable neurons, and keeps their coefficients."""

    def __init__(self, inner: Relaxation, neurons: Tensor) -> None:
        self.inner, self.neurons, self.start = inner, neurons, inner.start

    def backward(self, coefficients: Tensor, parameters: Tensor | None) -> tuple[Tensor, Tensor]:
        self.kept = coefficients[0][:, self.neurons]
        return self.inner.backward(coefficients.index_fill(2, self.neurons, 0), None)


def prune_stable_neurons(graph: Graph, boxes: IntermediateBounds) -> tuple[Graph, IntermediateBounds] | None:
    """`boxes` is for one region. None if the pruned network would be too large."""
    unstable = {i: unstable_neurons(op, boxes, graph.nodes[i].inputs[0]) for i, op in graph.activations.items()}
    kept = {i: mask[0].nonzero().squeeze(1) for i, mask in unstable.items()}
    count = sum(map(len, kept.values()))
    if count * (graph.nodes[0].size + count / 2) > _MOST_WEIGHTS:
        return None
    nodes, renamed = [Node(None, (), (graph.nodes[0].size,))], {0: 0}
    origins: dict[int, tuple[int, Tensor]] = {}

    def add_dense(target: int, neurons: Tensor) -> None:
        weights, bias, error = _in_terms_of_kept(graph, boxes, target, neurons, kept)
        used = {renamed[i]: weight for i, weight in weights.items() if i in renamed and weight.any()} or {0: weights[0]}
        origins[len(nodes)] = target, neurons
        nodes.append(
            Node(Dense(tuple(used.values())), tuple(used), (len(neurons),), bias, bias.abs(), bias_error=error)
        )

    for number, neurons in kept.items():
        if len(neurons):
            add_dense(graph.nodes[number].inputs[0], neurons)
            renamed[number] = len(nodes)
            nodes.append(Node(graph.activations[number], (len(nodes) - 1,), (len(neurons),)))
    add_dense(graph.output, torch.arange(graph.nodes[-1].size, device=graph.order.device))

    def inherit(new: IntermediateBounds, node: int) -> None:
        if node in origins:
            old, neurons = origins[node]
            new.narrow(node, boxes.lower[old][:, neurons], boxes.upper[old][:, neurons])

    pruned = replace(graph, nodes=tuple(nodes))
    return pruned, interval_bound_propagation(pruned, boxes.region, inherit)


def _in_terms_of_kept(
    graph: Graph, boxes: IntermediateBounds, target: int, neurons: Tensor, kept: dict[int, Tensor]
) -> tuple[dict[int, Tensor], Tensor, Tensor]:
    """Some neurons of `target` as a map of the input and the kept activations: weights by node, bias, and its error."""
    field = whole_field(graph, target)
    # With parallel lines, a row and its negative have opposite coefficients, and differ only in their offsets.
    relaxed = BackwardBounds(graph, field, boxes, sound=True, parallel=True)
    cuts = {number: _Cut(relaxation, kept[number]) for number, relaxation in relaxed.relaxations.items()}
    relaxed.relaxations.update(cuts)
    size = boxes.magnitude(0)[:, None]
    weights: dict[int, list[Tensor]] = {number: [] for number in (0, *cuts)}
    biases, errors = [], []
    for part in neurons.split(scaled_batch_size(CHUNK[neurons.device.type] // field.size)):
        spec = size.new_zeros(1, len(part), graph.nodes[target].size).scatter_(2, part[None, :, None], 1.0)
        above = relaxed.finish(relaxed.begin(-spec))
        mirrored = [above.weights[0][0], *(cut.kept for cut in cuts.values())]
        below = relaxed.finish(relaxed.begin(spec))
        least, most = below.offset[0], -above.offset[0]
        magnitude = least.abs() + most.abs() + dot(below.weights[0].abs(), size)[0]
        error = (most - least).abs() / 2 + graph.roundoff * magnitude
        for number, mirror in zip(weights, mirrored, strict=True):
            weight = cuts[number].kept if number else below.weights[0][0]
            weights[number].append(weight)
            # Zero, unless the library rounds a product differently from its negative.
            error += 2 * (weight + mirror).abs() @ boxes.magnitude(number)[0, kept.get(number, slice(None))]
        biases.append((least + most) / 2)
        errors.append(error)
    return {number: torch.cat(parts) for number, parts in weights.items()}, torch.cat(biases), torch.cat(errors)
