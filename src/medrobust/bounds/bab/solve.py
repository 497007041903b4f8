"""Branch and bound, taking turns with an attack, until one of them settles the question."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.bounds.bab.domains import Search
from medrobust.bounds.bab.falsify import falsify
from medrobust.bounds.bab.input_split import InputSplit
from medrobust.bounds.bab.prune_stable import condense
from medrobust.bounds.bab.query import Query
from medrobust.bounds.bab.relu_split import ReluSplit
from medrobust.bounds.crown.alpha import Schedule
from medrobust.bounds.crown.intermediate import SLOPES, CrownConfig, linear_boxes, output_bounds
from medrobust.bounds.crown.patches import whole_field
from medrobust.bounds.ibp import IntermediateBounds
from medrobust.deadline import Deadline

_FEW_INPUTS = 8
_THOROUGH = CrownConfig(hidden=Schedule(20, 0.5, 0.05), output=Schedule(60, 0.4, 0.02))
_ATTACK_STEPS = 60
_ATTACK_WORK = 5e7  # multiplications in one forward pass over all the starts of a round


class Answer(NamedTuple):
    bound: float
    """A sound lower bound on the safety of every clause. Above zero is a proof."""
    counterexample: Tensor | None = None


def branch_and_bound(query: Query, deadline: Deadline) -> Answer:
    graph, boxes = query.graph, None
    outputs = torch.eye(graph.nodes[-1].size, dtype=torch.float64, device=query.clauses.device)[None]
    bounds = outputs.new_full((len(query.clauses),), -math.inf)
    for effort in (SLOPES["crown"], SLOPES["optimised"], _THOROUGH):
        timed, is_first = replace(effort, deadline=deadline), boxes is None
        boxes = linear_boxes(graph, query.region, timed, boxes)
        bounds = bounds.maximum(query.safety(output_bounds(graph, boxes, outputs, timed), query.clauses))
        bound, rest = float(bounds.min()), replace(query, clauses=query.clauses[bounds <= 0])
        if bound > 0 or deadline.tick():
            return Answer(bound)
        if is_first and (found := _attack(rest, deadline)) is not None:
            return Answer(bound, found)

    assert boxes
    search = _choose_search(rest, boxes, deadline)
    if search is None:
        return Answer(bound)
    found = _branch(search, rest, deadline)
    if found is not None or len(search) or search.gave_up:
        return Answer(bound, found)
    return Answer(float(bounds.masked_fill(bounds <= 0, search.closed_bound).min()))


def _choose_search(query: Query, boxes: IntermediateBounds, deadline: Deadline) -> Search | None:
    """None if so many units are loose that branching is out of reach."""
    if query.region.ball is None and 0 < int((query.region.lower < query.region.upper).sum()) <= _FEW_INPUTS:
        return InputSplit(query, boxes, deadline)
    condensed = condense(query.graph, boxes)
    return ReluSplit(replace(query, graph=condensed[0]), condensed[1], deadline) if condensed else None


def _branch(search: Search, query: Query, deadline: Deadline) -> Tensor | None:
    """Until no domain is open, time is up, or there is a counterexample to return."""
    region, steps, next_attack = query.region.mapped(Tensor.float, slice(None)), 0, 4
    while len(search) and not deadline.tick():
        points, clauses = search.step()
        steps += 1
        if not len(points):
            continue
        points = region.project(points)
        safety = query.safety(query.graph.single(points), clauses)
        found = query.counterexample(points, safety)
        if found is None and steps >= next_attack:
            best = safety.argsort()[:32]
            found, next_attack = _attack(query, deadline, points[best], clauses[best]), min(2 * steps, steps + 64)
        if found is not None:
            return found
    return None


def _attack(query: Query, deadline: Deadline, hints: Tensor | None = None, aims: Tensor | None = None) -> Tensor | None:
    """From random starts, spread over the clauses, and from any `hints` with their clauses."""
    affordable = int(_ATTACK_WORK / whole_field(query.graph, query.graph.output).work)
    count = max(len(query.clauses), min(affordable, 2048))
    starts = query.region.sample(count).float()
    clauses = query.clauses[torch.arange(count, device=starts.device) % len(query.clauses)]
    if hints is not None and aims is not None:
        starts, clauses = torch.cat([hints, starts]), torch.cat([aims, clauses])
    return falsify(query, starts, clauses, _ATTACK_STEPS, deadline)
