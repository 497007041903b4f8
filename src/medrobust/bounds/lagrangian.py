"""The Lagrangian dual (Dvijotham et al., 2018, arXiv:1803.06567): a multiplier for each neuron, in closed form."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from medrobust.bounds.crown.alpha import Schedule, optimise_slopes
from medrobust.bounds.crown.backward import BackwardBounds, SlopePredictor
from medrobust.bounds.crown.patches import whole_field
from medrobust.bounds.graph import Activation, Graph, Linear, dot, moved
from medrobust.bounds.region import IntermediateBounds
from medrobust.deadline import Deadline


def lagrangian(graph: Graph, boxes: IntermediateBounds, spec: Tensor, multipliers: Mapping[int, Tensor]) -> Tensor:
    """A sound lower bound on `spec` times the output, (B, S), for any multipliers.

    Each node's equation `x = h(inputs)` is replaced by a penalty `λ·(h(inputs) − x)`, and each value is then
    minimised over its own box. A node without an entry has λ = 0. The last layer is always folded into `spec`,
    so no multipliers at all gives interval bounds.
    """
    field, folded = whole_field(graph, graph.output), _last_layer(graph)
    linear: dict[int, Tensor] = {graph.output: spec}
    nonlinear: dict[int, list[tuple[Activation, Tensor]]] = defaultdict(list)
    total = spec.new_zeros(spec.shape[:2])
    for number in field.windows:
        node, received = graph.nodes[number], linear.pop(number, None)
        multiplier = received if number in folded else multipliers.get(number) if number else None
        lower, upper = boxes.lower[number][:, None], boxes.upper[number][:, None]
        present = [term for term in (received, multiplier) if term is not None]
        if not present and number not in nonlinear:
            continue
        if graph.is_sound:
            rounding = graph.roundoff * boxes.magnitude(number)[:, None]
            for term in present:
                total = total - dot(term.abs(), rounding + boxes.noise[number][:, None])
            for _, weight in nonlinear.get(number, []):
                total = total - dot(weight.abs(), rounding + graph.roundoff)

        # The coefficient on the node's own value, as a tensor of the spec's type.
        tilt = (0 if received is None else received) - (0 if multiplier is None else multiplier)
        tilt = tilt + spec.new_zeros(1, 1, 1)
        for op, weight in nonlinear.pop(number, []):
            total = total + op.minimum(weight, tilt, lower, upper).sum(-1)
            tilt = torch.zeros_like(weight)  # the first activation has taken the linear term
        tilt = tilt.expand(*total.shape, node.size)
        if number == 0:
            total = total + boxes.region.minimum(tilt, graph.roundoff)
        else:
            total = total + dot(tilt.clamp(min=0), lower) + dot(tilt.clamp(max=0), upper)

        if multiplier is not None and isinstance(node.op, Activation):
            nonlinear[node.inputs[0]].append((node.op, multiplier))
        elif multiplier is not None and isinstance(node.op, Linear):
            if node.bias is not None:
                total = total + multiplier @ node.bias
            for source, share in zip(node.inputs, node.op.transpose(multiplier.reshape(-1, *node.shape)), strict=True):
                share = moved(share, field.footprints[number], field.windows[source]).reshape(*total.shape, -1)
                linear[source] = linear[source] + share if source in linear else share
    return total.nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def optimised_dual(
    graph: Graph,
    boxes: IntermediateBounds,
    spec: Tensor,
    steps: int,
    deadline: Deadline,
    verifier: SlopePredictor | None = None,
) -> Tensor:
    """The dual at the best multipliers found for each image, starting from `verifier`'s or else CROWN's.

    At the optimum, an affine layer passes its multiplier on unchanged and an activation scales it by a slope. So the
    search runs over those slopes, where it is far better conditioned, and the multipliers follow from them.
    """
    field = whole_field(graph, graph.output)
    search = BackwardBounds(graph, field, boxes, sound=False)
    start = verifier(search, spec.float()) if verifier and search.relaxations else None
    found = optimise_slopes(search, spec.float(), Schedule(steps, 0.3, 0.002), deadline, start)
    relaxed, multipliers = BackwardBounds(graph, field, boxes, sound=True), dict[int, Tensor]()
    relaxed.finish(relaxed.begin(spec, multipliers), found.parameters.double(), multipliers)
    return lagrangian(graph, boxes, spec, multipliers).maximum(lagrangian(graph, boxes, spec, {}))


def _last_layer(graph: Graph) -> set[int]:
    """The output, back to and including the last node with weights."""
    folded, number = set(), graph.output
    while isinstance(op := graph.nodes[number].op, Linear) and len(graph.nodes[number].inputs) == 1:
        folded.add(number)
        if op.mixes:
            break
        number = graph.nodes[number].inputs[0]
    return folded
