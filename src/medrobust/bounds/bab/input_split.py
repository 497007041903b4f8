"""Input splits (Bunel et al., 2018, arXiv:1711.00455), for few inputs. Each half gets new intermediate bounds."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from medrobust.bounds.bab.domains import BATCH, Brancher, join, pick
from medrobust.bounds.bab.query import Query
from medrobust.bounds.crown.alpha import Schedule, optimise_slopes
from medrobust.bounds.crown.backward import BackwardBounds
from medrobust.bounds.crown.intermediate import crown_boxes
from medrobust.bounds.crown.patches import whole_field
from medrobust.bounds.crown.tighten import CrownConfig
from medrobust.bounds.region import IntermediateBounds, Region
from medrobust.deadline import Deadline
from medrobust.oom import scaled_batch_size

_SCHEDULE = Schedule(8, 0.5, 0.1)
_THINNEST = 1e-7  # of the whole box: float32 cannot search a thinner slice


class _Domains(NamedTuple):
    lower: Tensor
    upper: Tensor
    """The boxes of all nodes, side by side. The input's comes first."""
    spec: Tensor
    """For each clause, the mean of its outputs that is being bounded."""
    clauses: Tensor
    """Which clauses are still open."""


class InputSplit(Brancher[_Domains]):
    def __init__(self, query: Query, boxes: IntermediateBounds, deadline: Deadline) -> None:
        region = query.region
        self._query, self._deadline = query, deadline
        self._field = whole_field(query.graph, query.graph.output)
        self._sizes = [node.size for node in query.graph.nodes]
        self._axes = (region.lower < region.upper)[0].nonzero().squeeze(1)
        affordable = BATCH[self._axes.device.type] // (self._field.size * len(query.clauses))
        self._batch = max(2, scaled_batch_size(min(1024, affordable)))
        everything = torch.ones_like(query.clauses[:, 0])
        super().__init__(_Domains(*_side_by_side(boxes), query.even_spec[None], everything[None]))

    def step(self) -> tuple[Tensor, Tensor]:
        query, domains = self._query, self.pop(self._batch)
        lowers, uppers = (list(ends.split(self._sizes, 1)) for ends in (domains.lower, domains.upper))
        region = Region.box(lowers[0], uppers[0])
        known = IntermediateBounds(region, lowers, uppers)
        boxes = crown_boxes(query.graph, region, CrownConfig(deadline=self._deadline), known)

        search = BackwardBounds(query.graph, self._field, boxes, sound=False)
        found = optimise_slopes(search, domains.spec, _SCHEDULE, self._deadline, mixable=query.mixable(query.clauses))
        sound_pass = BackwardBounds(query.graph, self._field, boxes, sound=True)
        bounds = sound_pass.bound(query.as_means(found.spec, query.clauses), found.parameters)
        if (closed := domains.clauses & (bounds > 0)).any():
            self.closed_bound = min(self.closed_bound, float(bounds[closed].min()))

        still_open = domains.clauses & ~closed
        left = still_open.any(1)
        worst = torch.arange(len(left), device=left.device), bounds.masked_fill(~still_open, math.inf).argmin(1)
        collected: dict[int, Tensor] = {}
        linear = search.finish(search.begin(found.spec[worst][:, None]), found.parameters[worst][:, None], collected)
        if left.any():
            children = _Domains(*_side_by_side(boxes), found.spec, still_open)
            self._split(pick(children, left), self._scores(boxes[left], {i: s[left, 0] for i, s in collected.items()}))
        return search.region.minimiser(linear.weights[0])[left, 0], query.clauses[worst[1][left]]

    def _scores(self, boxes: IntermediateBounds, coefficients: dict[int, Tensor]) -> Tensor:
        """Branching scores: what each relaxation costs the bound, shared among the inputs by how far they move it."""
        graph, region = self._query.graph, boxes.region
        widths = region.upper - region.lower
        steps = F.one_hot(self._axes, self._sizes[0]) * widths[:, None] / 2
        centre = region.centre[:, None]
        above, below = (graph.fp32.values((centre + s).flatten(0, 1).float()) for s in (steps, -steps))
        # On a tie, the widest side goes first.
        scores = 1e-12 * (widths / (self._query.region.upper - self._query.region.lower))[:, self._axes]
        for number, op in graph.activations.items():
            if number in coefficients:
                source = graph.nodes[number].inputs[0]
                moves = (above[source] - below[source]).abs().view(len(region), len(self._axes), -1)
                cost = op.cost(coefficients[number], boxes.lower[source].float(), boxes.upper[source].float())
                scores += (moves @ (cost / moves.sum(1).clamp_min(1e-20))[..., None]).squeeze(2).nan_to_num(0, 0, 0)
        return scores

    def _split(self, domains: _Domains, scores: Tensor) -> None:
        root = self._query.region
        shares = (domains.upper - domains.lower)[:, self._axes] / (root.upper - root.lower)[:, self._axes]
        can_split = (shares > _THINNEST).any(1)
        self.gave_up |= not can_split.all()
        if not can_split.any():
            return
        # No side may be neglected for ever, or the search would not end.
        neglected = shares < 1e-3 * shares.amax(1, keepdim=True)
        axis = self._axes[scores.masked_fill(neglected | (shares <= _THINNEST), -1).argmax(1, keepdim=True)]
        middle = (domains.lower.gather(1, axis) + domains.upper.gather(1, axis)) / 2
        halves = [
            domains._replace(upper=domains.upper.scatter(1, axis, middle)),
            domains._replace(lower=domains.lower.scatter(1, axis, middle)),
        ]
        self.push(join([pick(half, can_split) for half in halves]))


def _side_by_side(boxes: IntermediateBounds) -> tuple[Tensor, Tensor]:
    return torch.cat([boxes.region.lower, *boxes.lower[1:]], 1), torch.cat([boxes.region.upper, *boxes.upper[1:]], 1)
