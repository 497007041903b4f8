"""Linear bounds: back-substitution for the output, and for the intermediate units that need it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from medrobust.bounds.crown.alpha import Schedule, ascend
from medrobust.bounds.crown.backward import BackwardBounds, Guess
from medrobust.bounds.crown.patches import ReceptiveField, cheapest_field, whole_field
from medrobust.bounds.graph.graph import Graph
from medrobust.bounds.graph.linear_ops import Linear
from medrobust.bounds.graph.relaxations import Activation
from medrobust.bounds.ibp import IntermediateBounds, interval_bound_propagation
from medrobust.bounds.region import Region
from medrobust.deadline import Deadline
from medrobust.oom import scaled_batch_size

# Coefficients alive at once. On the CPU, chunks that fit the cache are also the fastest.
CHUNK = {"cpu": 3 * 2**20, "cuda": 2**26}


@dataclass(frozen=True)
class CrownConfig:
    parallel: bool = False
    """Wong and Kolter's slopes."""
    as_published: bool = False
    """Back-substitute for every unit, with no help from intervals."""
    hidden: Schedule | None = None
    """How to optimise the slopes for each intermediate bound."""
    output: Schedule | None = None
    guess: Guess | None = None
    """The output's slopes, or where their optimisation starts."""
    deadline: Deadline = field(default_factory=Deadline)


SLOPES = {
    "wong-kolter": CrownConfig(parallel=True, as_published=True),
    "crown": CrownConfig(),
    "optimised": CrownConfig(hidden=Schedule(14, 0.5, 0.04), output=Schedule(30, 0.4, 0.03)),
}


def bound_rows(
    graph: Graph,
    frame: ReceptiveField,
    boxes: IntermediateBounds,
    sites: Tensor | None,
    rows: Tensor,
    schedule: Schedule | None,
    effort: CrownConfig,
) -> Tensor:
    """Sound lower bounds on `rows` times the frame's target."""
    checker, parameters = BackwardBounds(graph, frame, boxes, sites, sound=True, parallel=effort.parallel), None
    guess = effort.guess if frame.target == graph.output else None
    if (schedule or guess) and checker.relaxations:
        search = BackwardBounds(graph, frame, boxes, sites, sound=False)
        parameters = guess(search, rows.float()) if guess else None
        if schedule:
            parameters = ascend(search, rows.float(), schedule, effort.deadline, parameters).parameters
    return checker.bound(rows, parameters)


def output_bounds(graph: Graph, boxes: IntermediateBounds, rows: Tensor, effort: CrownConfig) -> Tensor:
    frame = whole_field(graph, graph.output)
    bounds = rows.new_empty(rows.shape[:2])
    counts = torch.full((len(rows),), rows.shape[1], device=rows.device)
    for sites, part in _chunks(counts, frame):
        bounds[sites, part] = bound_rows(graph, frame, boxes, sites, rows[sites, part], effort.output, effort)
    return bounds


def interval_boxes(graph: Graph, region: Region) -> IntermediateBounds:
    """Plain intervals, but for the first layer under a round ball, whose box has radius ε‖W_j‖."""
    first = _first_layers(graph) if region.ball else set()

    def refine(boxes: IntermediateBounds, node: int) -> None:
        if node in first:
            _tighten(graph, boxes, node, torch.ones_like(boxes.lower[node]).bool().repeat(2, 1, 1), None, CrownConfig())

    return interval_bound_propagation(graph, region, refine)


def linear_boxes(
    graph: Graph, region: Region, effort: CrownConfig, known: IntermediateBounds | None = None
) -> IntermediateBounds:
    """Boxes tightened wherever an activation is still loose. After the deadline the rest stay as intervals."""
    readers = {graph.nodes[number].inputs[0]: op for number, op in graph.activations.items()}
    exact = {0} if region.ball else {0, *_first_layers(graph)}
    centres = graph.values(region.centre)

    def refine(boxes: IntermediateBounds, node: int) -> None:
        if known:
            boxes.narrow(node, known.lower[node], known.upper[node])
        if node not in readers or node in exact:
            return

        loose = partial(unstable_neurons, readers[node], boxes, node)
        if effort.as_published:
            boxes.lower[node], boxes.upper[node] = (torch.full_like(centres[node], s * torch.inf) for s in (-1, 1))
            _tighten(graph, boxes, node, torch.ones_like(centres[node]).bool().repeat(2, 1, 1), None, effort)
            return
        if not known:
            # One end is enough to show that a unit keeps its sign, and its value at the centre says which.
            nearer = torch.stack([centres[node] > 0, centres[node] <= 0])
            for ends in (nearer, ~nearer):
                _tighten(graph, boxes, node, ends & loose(), None, effort)
        if known or effort.hidden:
            _tighten(graph, boxes, node, loose().repeat(2, 1, 1), effort.hidden, effort)

    return interval_bound_propagation(graph, region, refine)


def unstable_neurons(op: Activation, boxes: IntermediateBounds, node: int) -> Tensor:
    """Which units of `node` the activation after it bends, by more than rounding."""
    margin = 4 * boxes.noise[node]
    return op.is_unstable(boxes.lower[node] + margin, boxes.upper[node] - margin)


def _first_layers(graph: Graph) -> set[int]:
    """Nodes that are one layer of weights away from the input, where intervals are exact over a box."""
    depth = {0: 0}
    for number, node in enumerate(graph.nodes):
        if isinstance(node.op, Linear) and len(node.inputs) == 1 and node.inputs[0] in depth:
            depth[number] = depth[node.inputs[0]] + node.op.mixes
    return {number for number, layers in depth.items() if layers == 1}


def _tighten(
    graph: Graph, boxes: IntermediateBounds, node: int, ends: Tensor, schedule: Schedule | None, effort: CrownConfig
) -> None:
    """`ends` is a (2, B, size) mask of the lower and upper ends to work on."""
    frame = cheapest_field(graph, node)
    width = graph.nodes[node].shape[2] if frame.is_local else graph.nodes[node].size
    wanted = torch.cat(list(ends.reshape(2, -1, width)), 1)
    found = torch.full(wanted.shape, -torch.inf, dtype=boxes.lower[0].dtype, device=wanted.device)
    # Under autograd each chunk is computed again on the way back, so that memory stays that of one chunk.
    bound = partial(checkpoint, bound_rows, use_reentrant=False) if boxes.lower[node].requires_grad else bound_rows
    so_far = boxes[:]
    for sites, part in _chunks(wanted.sum(1), frame):
        if effort.deadline.tick():
            break
        # Sites with fewer ends than the chunk's most are filled up with other ends, which can only help.
        chosen = wanted[sites].byte().sort(dim=1, descending=True, stable=True).indices[:, part]
        signs = 1.0 - 2 * (chosen >= width).to(found.dtype)
        rows = found.new_zeros(*chosen.shape, width).scatter_(2, chosen[..., None] % width, signs[..., None])
        found[sites[:, None], chosen] = bound(graph, frame, so_far, sites, rows, schedule, effort)
    lower, negated_upper = (half.reshape(len(boxes.region), -1) for half in found.split(width, 1))
    boxes.narrow(node, lower, -negated_upper)


def _chunks(counts: Tensor, frame: ReceptiveField) -> Iterator[tuple[Tensor, slice]]:
    """Sites with about equally many rows, and which of those rows, so that each chunk fits the budget."""
    capacity = scaled_batch_size(CHUNK[counts.device.type] // frame.size)
    ordered, sites = counts.sort(descending=True, stable=True)
    negated, start, stop = (-ordered).cpu(), 0, int((counts > 0).sum())
    while start < stop:
        most = int(-negated[start])
        # A small chunk costs more in calls than its padding would.
        alike = max(int(torch.searchsorted(negated, -0.75 * most, right=True)) - start, capacity // (8 * most))
        taken = max(1, min(capacity // most, alike, stop - start))
        for first in range(0, most, capacity):
            yield sites[start : start + taken], slice(first, min(most, first + capacity))
        start += taken
