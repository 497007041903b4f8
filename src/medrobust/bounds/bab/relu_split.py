"""ReLU splits, in the style of β-CROWN (Wang et al., 2021, arXiv:2103.06624).

A branch fixes one unstable neuron's sign, and that constraint gets a multiplier β in place of the slope α. The neuron
is chosen by trying the best-scored candidates, as in filtered smart branching. A sigmoid or tanh is bisected.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.bounds.bab.domains import BATCH, Brancher, join, pick
from medrobust.bounds.bab.lp import solve_leaf
from medrobust.bounds.bab.query import Query
from medrobust.bounds.crown.alpha import Schedule, optimise_slopes
from medrobust.bounds.crown.backward import BackwardBounds
from medrobust.bounds.crown.patches import whole_field
from medrobust.bounds.graph import Activation
from medrobust.bounds.region import IntermediateBounds
from medrobust.deadline import Deadline
from medrobust.oom import scaled_batch_size

_ROOT = Schedule(60, 0.4, 0.02)
_STAGES = (Schedule(4, 0.2, 0.15), Schedule(10, 0.15, 0.05))  # many domains close after the first
_TRIAL = Schedule(1, 0.1, 0.1)
_LEAF = Schedule(300, 0.3, 0.001)
_FEWEST_TRIALS, _MOST_TRIALS = 3, 32


class _Domains(NamedTuple):
    lower: Tensor
    upper: Tensor
    """Of the activations' inputs, side by side. They are float32, rounded outwards, so exact in float64."""
    parameters: Tensor
    spec: Tensor
    clause: Tensor


class ReluSplit(Brancher[_Domains]):
    def __init__(self, query: Query, boxes: IntermediateBounds, deadline: Deadline) -> None:
        graph = query.graph
        self._query, self._boxes, self._deadline = query, boxes, deadline
        self._field = whole_field(graph, graph.output)
        self._sources = {i: graph.nodes[i].inputs[0] for i in graph.activations if i in self._field.windows}
        self._batch = max(2, scaled_batch_size(min(2048, BATCH[query.clauses.device.type] // self._field.size)))

        def root_ends(ends: list[Tensor], outwards: float) -> Tensor:
            joined = torch.cat([ends[0][:, :0], *(ends[i] for i in self._sources.values())], 1).float()
            return joined.nextafter(joined.new_tensor(outwards)).expand(len(query.clauses), -1)

        lower, upper = root_ends(boxes.lower, -math.inf), root_ends(boxes.upper, math.inf)
        roots = _Domains(lower, upper, torch.zeros_like(lower), query.even_spec, query.clauses)
        roots = roots._replace(parameters=self._relax(roots, sound=False).joined("start")[:, 0].expand_as(lower))
        super().__init__(self._improve(roots, _ROOT)[0])

    def step(self) -> tuple[Tensor, Tensor]:
        domains = self.pop(self._batch)
        for schedule in _STAGES:
            domains, estimates = self._close(*self._improve(domains, schedule))
            if not len(estimates):
                return self._query.region.centre[:0].float(), domains.clause

        points, costs = self._inspect(domains)
        is_leaf = (costs < 0).all(1)
        for row in is_leaf.nonzero().squeeze(1).tolist():
            if (point := self._settle(pick(domains, slice(row, row + 1)))) is not None:
                points[row] = point
        if not is_leaf.all():
            # The worst go on top, since that is where a counterexample would be.
            order = estimates.argsort(descending=True)
            order = order[~is_leaf[order]]
            self.push(self._branch(pick(domains, order), costs[order], estimates[order]))
        return points, domains.clause

    def _layers(self, domains: _Domains) -> Iterator[tuple[int, Activation, Tensor, Tensor]]:
        """Each activation's node and operator, and its input's box in each domain."""
        graph, start = self._query.graph, 0
        for number in self._sources:
            neurons = slice(start, start := start + graph.nodes[number].size)
            yield number, graph.activations[number], domains.lower[:, neurons], domains.upper[:, neurons]

    def _relax(self, domains: _Domains, *, sound: bool) -> BackwardBounds:
        boxes, sides = replace(self._boxes, lower=list(self._boxes.lower), upper=list(self._boxes.upper)), {}
        for number, _, lower, upper in self._layers(domains):
            boxes.lower[self._sources[number]], boxes.upper[self._sources[number]] = lower, upper
            sides[number] = (lower >= 0).float() - (upper <= 0).float()
        return BackwardBounds(self._query.graph, self._field, boxes, sound=sound, sides=sides)

    def _improve(self, domains: _Domains, schedule: Schedule) -> tuple[_Domains, Tensor]:
        spec, start, mixable = domains.spec[:, None], domains.parameters[:, None], domains.clause[:, None]
        search = self._relax(domains, sound=False)
        found = optimise_slopes(search, spec, schedule, self._deadline, start, self._query.mixable(mixable))
        return domains._replace(parameters=found.parameters[:, 0], spec=found.spec[:, 0]), found.estimate[:, 0]

    def _close(self, domains: _Domains, estimates: Tensor) -> tuple[_Domains, Tensor]:
        """Drop the domains whose bound is still positive when recomputed in float64."""
        closed = estimates > 0
        if closed.any():
            likely = pick(domains, closed)
            spec = self._query.as_means(likely.spec, likely.clause)[:, None]
            bounds = self._relax(likely, sound=True).bound(spec, likely.parameters[:, None])[:, 0]
            closed[closed.clone()] = bounds > 0
            self.closed_bound = min(self.closed_bound, float(bounds.masked_fill(bounds <= 0, math.inf).min()))
        return pick(domains, ~closed), estimates[~closed]

    def _inspect(self, domains: _Domains) -> tuple[Tensor, Tensor]:
        """Each domain's worst input, and what each neuron's relaxation costs the bound: -1 if it cannot be split."""
        search, collected = self._relax(domains, sound=False), dict[int, Tensor]()
        linear = search.finish(search.begin(domains.spec[:, None]), domains.parameters[:, None], collected)
        costs = [domains.lower[:, :0]]
        for number, op, lower, upper in self._layers(domains):
            middle, cost = op.split_point(lower, upper), op.cost(collected[number][:, 0], lower, upper)
            costs.append(cost.nan_to_num_(0).masked_fill_(~((lower < middle) & (middle < upper)), -1))
        return search.region.minimiser(linear.weights[0])[:, 0], torch.cat(costs, 1)

    def _branch(self, domains: _Domains, costs: Tensor, estimates: Tensor) -> _Domains:
        """Try the costliest neurons of each domain, and split the one whose two halves gain most."""
        count, each = len(costs), torch.arange(len(costs), device=costs.device)
        # Near the root there is room in the batch, and a good choice matters most.
        trials = min(max(_FEWEST_TRIALS, self._batch // (2 * count)), _MOST_TRIALS, costs.shape[1])
        largest, neurons = costs.topk(trials, 1)
        neurons = torch.where(largest < 0, neurons[:, :1], neurons)
        halves, merit = [], torch.ones_like(largest)
        for half in self._halves(pick(domains, each.repeat_interleave(trials)), neurons.reshape(-1, 1)):
            batches = (pick(half, slice(i, i + self._batch)) for i in range(0, count * trials, self._batch))
            parts, after = zip(*(self._improve(batch, _TRIAL) for batch in batches), strict=True)
            halves.append(join(parts))
            merit *= (torch.cat(after).view(count, trials).clamp(max=0) - estimates[:, None]).clamp(min=1e-6)
        both: _Domains = join([pick(half, merit.argmax(1) + trials * each) for half in halves])
        return pick(both, torch.stack([each, each + count], 1).flatten())

    def _halves(self, domains: _Domains, neurons: Tensor) -> list[_Domains]:
        layers = list(self._layers(domains))
        middle = torch.cat([op.split_point(lower, upper) for _, op, lower, upper in layers], 1).gather(1, neurons)
        # A ReLU's slope gives way to a multiplier, from 0. A sigmoid or tanh goes back to its default slope.
        restart = torch.cat([torch.full_like(lower[0], not op.is_piecewise_linear) for _, op, lower, _ in layers])
        domains = domains._replace(parameters=domains.parameters.scatter(1, neurons, restart[neurons]))
        return [
            domains._replace(upper=domains.upper.scatter(1, neurons, middle)),
            domains._replace(lower=domains.lower.scatter(1, neurons, middle)),
        ]

    def _settle(self, leaf: _Domains) -> Tensor | None:
        """Close a domain that cannot be split, or else return its worst point."""
        if self._deadline.tick():
            self.push(leaf)
            return None
        bound, point = solve_leaf(self._relax(leaf, sound=True), leaf.clause[0])
        if bound > 0:
            self.closed_bound = min(self.closed_bound, bound)
            return None
        if self._query.region.ball:  # the linear programme knows only the box around it
            leaf, estimates = self._close(*self._improve(leaf, _LEAF))
            self.gave_up |= len(estimates) > 0
            return self._inspect(leaf)[0][0] if len(estimates) else None
        self.gave_up = True
        return point
