"""RUB, the robust upper bound for an L1 ball (Bertsimas et al., 2021, arXiv:2112.09279).

From each corner of the ball, intervals are carried forwards with one change: a ReLU's lower end follows the line
that the clean image chose for it. Every upper end is then convex in the perturbation and every lower end concave,
so the worst corner bounds the whole ball. The ball is not cut to [0, 1].
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from medrobust.bounds.graph import Graph, Linear, Node, ReLU, UnboundableError
from medrobust.bounds.ibp import interval_bound_propagation
from medrobust.bounds.lagrangian import lagrangian
from medrobust.bounds.region import IntermediateBounds, Region
from medrobust.errors import InputError
from medrobust.oom import scaled_batch_size
from medrobust.threats import Threat

# Neurons alive at once. On the CPU, chunks that fit the cache are also the fastest.
_CHUNK = {"cpu": 2**19, "cuda": 2**26}
_MOST_WORK = 2**25
"""Inputs times hidden neurons. A 28 px colour image in a small convolutional network is half of this."""


def require_l1(threat: Threat) -> None:
    if not threat.is_in("l1"):
        raise InputError(f"RUB bounds the L1 ball, not the {threat.symbol} ball.")


class Corners:
    """A ReLU network, cut after its first layers. Up to there each corner is the clean value plus one column."""

    def __init__(self, graph: Graph) -> None:
        if not all(isinstance(op, ReLU) for op in graph.activations.values()):
            raise UnboundableError("RUB bounds only networks whose activations are ReLUs or leaky ReLUs.")
        cut = max(n for n in range(min(graph.activations, default=graph.output)) if _is_cut(graph, n))
        self._front = replace(graph, nodes=graph.nodes[: cut + 1])
        # The larger of two concave lower ends is not concave, so max pooling loses its shortcut.
        rest = [replace(n, inputs=tuple(i - cut for i in n.inputs), larger_of=None) for n in graph.nodes[cut + 1 :]]
        self._back = replace(graph, nodes=(Node(None, (), graph.nodes[cut].shape), *rest))
        self._graph, self._cut, self._inputs = graph, cut, graph.nodes[0].size
        self._neurons = sum(node.size for node in self._back.nodes)
        self.work = self._inputs * self._neurons
        if self.work > _MOST_WORK:
            raise UnboundableError(
                f"RUB visits two corners for each of {self._inputs:,} inputs, which is too slow with "
                f"{self._neurons:,} units. It suits small networks at about 28 px; rub-head suits large ones."
            )

    def bounds(self, region: Region, spec: Tensor) -> Tensor:
        """Lower bounds on `spec` times the output, (B, S), over the region's L1 ball."""
        return self._worst(region, spec)[0]

    def at_worst_corners(self, region: Region, spec: Tensor) -> Tensor:
        """The same values. Only each margin's worst corner is computed with gradients."""
        with torch.no_grad():  # on a graph of its own, since a graph keeps what it has derived from its weights
            corners = Corners(self._graph)._worst(region, spec)[1]
        columns = self._columns(corners.flatten() % self._inputs).view(*corners.shape, -1)
        moves = torch.where(corners[..., None] < self._inputs, columns, -columns)
        return self._at(self._start(region), moves, spec).diagonal(0, 1, 2)

    def _worst(self, region: Region, spec: Tensor) -> tuple[Tensor, Tensor]:
        least, corners = torch.full_like(spec[..., 0], torch.inf), torch.zeros_like(spec[..., 0], dtype=torch.long)
        start = self._start(region)
        for inputs, images in self._chunks(len(region), spec.device):
            columns = self._columns(inputs)
            moves, numbers = torch.cat([columns, -columns])[None], torch.cat([inputs, inputs + self._inputs])
            for part in images:
                found, index = self._at([values[part] for values in start], moves, spec[part]).min(1)
                corners[part] = torch.where(found < least[part], numbers[index], corners[part])
                least[part] = least[part].minimum(found)
        return least, corners

    def _chunks(self, count: int, device: torch.device) -> Iterator[tuple[Tensor, list[slice]]]:
        points = max(2, scaled_batch_size(_CHUNK[device.type] // self._neurons))
        for inputs in torch.arange(self._inputs, device=device).split(points // 2):
            images = max(1, points // (2 * len(inputs)))
            yield inputs, [slice(first, first + images) for first in range(0, count, images)]

    def _columns(self, inputs: Tensor) -> Tensor:
        """How the cut's neurons move with each of these inputs."""
        weight = next(w for node in self._graph.nodes if isinstance(node.op, Linear) for w in node.op.weights)
        one_hot = weight.new_zeros(len(inputs), self._inputs).scatter_(1, inputs[:, None], 1)
        return replace(self._front, nodes=tuple(replace(node, bias=None) for node in self._front.nodes))(one_hot)

    def _start(self, region: Region) -> list[Tensor]:
        """For each image: the radius, the cut's clean value and its rounding error, then each ReLU's clean slopes."""
        assert region.ball
        x, radius = region.centre, torch.as_tensor(region.ball.eps)[:, None]
        values = self._graph.values(x)
        error = torch.zeros_like(radius)
        if self._graph.is_sound:
            # The clean value, the column and their sum each err by less than the noise of a box around the ball.
            around = interval_bound_propagation(self._front, Region.box(x - radius, x + radius))
            error = 3 * around.noise[-1] + self._graph.roundoff * around.magnitude(self._cut)
        slopes = [
            torch.where(values[self._graph.nodes[number].inputs[0]] > 0, x.new_ones(()), op.leak)
            for number, op in self._graph.activations.items()
            if isinstance(op, ReLU)
        ]
        return [radius, values[self._cut], error, *slopes]

    def _at(self, start: list[Tensor], moves: Tensor, spec: Tensor) -> Tensor:
        """(B, corners, S), for moves of (B or 1, corners, neurons)."""
        radius, clean, error, *slopes = (values[:, None] for values in start)
        points = torch.addcmul(clean, radius, moves)
        count, back = points.shape[:2], self._back
        ends = (points - error, points + error) if back.is_sound else (points, points)
        lines = dict(zip(back.activations, slopes, strict=True))

        def follow_clean_lines(boxes: IntermediateBounds, node: int) -> None:
            if node in lines:
                lower = (boxes.lower[back.nodes[node].inputs[0]].unflatten(0, count) * lines[node]).flatten(0, 1)
                boxes.lower[node] = lower.sub(lower.abs(), alpha=back.roundoff) if back.is_sound else lower

        region = Region(ends[0].flatten(0, 1), ends[1].flatten(0, 1), points.flatten(0, 1))
        each = spec[:, None].expand(*count, -1, -1).flatten(0, 1)
        return lagrangian(back, interval_bound_propagation(back, region, follow_clean_lines), each, {}).view(*count, -1)


def _is_cut(graph: Graph, number: int) -> bool:
    """Whether everything after this node reads the input only through it."""
    return all(i >= number for node in graph.nodes[number + 1 :] for i in node.inputs)
