"""Branch and bound (Bunel et al., 2018, arXiv:1711.00455), in turns with an attack, until either settles the query."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from medrobust.bounds.bab.domains import Brancher
from medrobust.bounds.bab.falsify import falsify
from medrobust.bounds.bab.input_split import InputSplit
from medrobust.bounds.bab.prune_stable import prune_stable_neurons
from medrobust.bounds.bab.query import Query
from medrobust.bounds.bab.relu_split import ReluSplit
from medrobust.bounds.crown.alpha import Schedule
from medrobust.bounds.crown.intermediate import crown_boxes
from medrobust.bounds.crown.tighten import SLOPES, CrownConfig, output_bounds
from medrobust.deadline import Deadline

_FEW_INPUTS = 8
_THOROUGH = CrownConfig(hidden=Schedule(20, 0.5, 0.05), output=Schedule(60, 0.4, 0.02))


class Answer(NamedTuple):
    bound: float
    """A sound lower bound on the margin of every clause. Above zero is a proof."""
    counterexample: Tensor | None = None


def branch_and_bound(query: Query, deadline: Deadline) -> Answer:
    graph, boxes = query.graph, None
    outputs = torch.eye(graph.nodes[-1].size, dtype=torch.float64, device=query.clauses.device)[None]
    bounds = outputs.new_full((len(query.clauses),), -math.inf)
    for config in (SLOPES["crown"], SLOPES["optimised"], _THOROUGH):
        timed, is_first = config._replace(deadline=deadline), boxes is None
        boxes = crown_boxes(graph, query.region, timed, boxes)
        bounds = bounds.maximum(query.margin(output_bounds(graph, boxes, outputs, timed), query.clauses))
        bound, rest = float(bounds.min()), replace(query, clauses=query.clauses[bounds <= 0])
        if bound > 0 or deadline.tick():
            return Answer(bound)
        if is_first and (found := falsify(rest, deadline)) is not None:
            return Answer(bound, found)

    assert boxes
    if query.region.ball is None and 0 < int((query.region.lower < query.region.upper).sum()) <= _FEW_INPUTS:
        search: Brancher[Any] = InputSplit(rest, boxes, deadline)
    elif pruned := prune_stable_neurons(graph, boxes):
        search = ReluSplit(replace(rest, graph=pruned[0]), pruned[1], deadline)
    else:  # too many neurons are unstable
        return Answer(bound)
    found = _branch(search, rest, deadline)
    if found is not None or len(search) or search.gave_up:
        return Answer(bound, found)
    return Answer(float(bounds.masked_fill(bounds <= 0, search.closed_bound).min()))


def _branch(search: Brancher[Any], query: Query, deadline: Deadline) -> Tensor | None:
    """Until no domain is open, time is up, or there is a counterexample to return."""
    region, steps, next_attack = query.region.mapped(Tensor.float, slice(None)), 0, 4
    while len(search) and not deadline.tick():
        points, clauses = search.step()
        steps += 1
        if not len(points):
            continue
        points = region.project(points)
        margin = query.margin(query.graph.fp32(points), clauses)
        found = query.counterexample(points, margin)
        if found is None and steps >= next_attack:
            best = margin.argsort()[:32]
            found, next_attack = falsify(query, deadline, (points[best], clauses[best])), min(2 * steps, steps + 64)
        if found is not None:
            return found
    return None
