"""Back-substitution: the one walk from a node to the input, through the activations' relaxations.

In float64 every step is charged for its rounding, and the result is a sound lower bound. In float32 it is only a
search for good parameters.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.bounds.crown.patches import ReceptiveField, Sites
from medrobust.bounds.graph.graph import Graph
from medrobust.bounds.graph.linear_ops import Convolution, Dense, Linear
from medrobust.bounds.graph.relaxations import Box, Relaxation, ReLU, dot
from medrobust.bounds.graph.windows import moved
from medrobust.bounds.ibp import IntermediateBounds


class LinearBound(NamedTuple):
    """A walk in mid-course: the rows are at least `offset` plus `pending` times those nodes' values."""

    pending: dict[int, Tensor]
    offset: Tensor


class BackwardBounds:
    """A frame of the network, relaxed over given boxes at given sites."""

    def __init__(
        self,
        graph: Graph,
        frame: ReceptiveField,
        boxes: IntermediateBounds,
        sites: Tensor | None = None,
        *,
        sound: bool,
        parallel: bool = False,
        sides: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.frame, self.graph = frame, graph if sound else graph.single
        where, dtype = Sites(graph, frame, sites), boxes.lower[0].dtype if self.graph is graph else torch.float32
        sound, self._roundoff = self.graph.is_sound, self.graph.roundoff

        def cut(node: int, values: Tensor) -> Tensor:
            return where.cut(node, values).to(dtype)[:, None]

        is_shared = len(boxes.region) == 1 and not frame.is_local
        self.region = boxes.region.mapped(lambda values: cut(0, values)[:, 0], slice(1) if is_shared else where.images)
        self._noise = cut(frame.target, boxes.noise[frame.target]) if sound else None
        self._biases = {i: cut(i, b[None]) for i in frame.windows if (b := self.graph.nodes[i].bias) is not None}
        self._masks: dict[int, Tensor] = {}
        self.relaxations: dict[int, Relaxation] = {}
        for number in reversed(frame.windows):
            node = graph.nodes[number]
            if number in graph.activations:
                source, op = node.inputs[0], graph.activations[number]
                # Node `number` has its source's shape, but its own window.
                lower, upper = cut(number, boxes.lower[source]), cut(number, boxes.upper[source])
                rounding = None
                if sound:
                    size = torch.maximum(-lower, upper) + float(not op.is_piecewise_linear)
                    rounding = cut(number, boxes.noise[source]).add(size, alpha=graph.roundoff)
                side = sides[number].to(dtype)[:, None] if sides and op.is_piecewise_linear else None
                self.relaxations[number] = op.relax(Box(lower, upper, rounding, side), parallel=parallel)
            elif isinstance(node.op, Convolution) and self._feels_padding(node.inputs[0]):
                inside = where.inside(node.inputs[0])
                if inside is not None:
                    self._masks[node.inputs[0]] = inside.to(dtype)[:, None]

    def joined(self, name: str) -> Tensor:
        """The relaxations' `start`, `least` or `most`, side by side."""
        values = [getattr(relaxation, name) for relaxation in self.relaxations.values()]
        return torch.cat(values, -1) if values else self.region.lower.new_zeros(1, 1, 0)

    def by_node(self, parameters: Tensor) -> dict[int, Tensor]:
        sizes = [relaxation.start.shape[-1] for relaxation in self.relaxations.values()]
        return dict(zip(self.relaxations, parameters.split(sizes, -1), strict=False))

    def box(self, activation: int) -> tuple[Tensor, Tensor]:
        """The ends of an activation's input."""
        box = self.relaxations[activation].box
        return box.lower, box.upper

    def begin(self, rows: Tensor, seen: dict[int, Tensor] | None = None) -> LinearBound:
        """Carry `rows`, coefficients on the target, as far as no parameter matters."""
        offset = rows.new_zeros(rows.shape[:2]) if self._noise is None else -dot(rows.abs(), self._noise)
        last = max(self.relaxations, default=0)
        return self._walk(
            LinearBound({self.frame.target: rows}, offset), (i for i in self.frame.windows if i > last), {}, seen
        )

    def finish(
        self, begun: LinearBound, parameters: Tensor | None = None, seen: dict[int, Tensor] | None = None
    ) -> LinearBound:
        """Carry the rows on to the input. `seen` collects the coefficients at each node."""
        last, by_node = max(self.relaxations, default=0), {} if parameters is None else self.by_node(parameters)
        return self._walk(begun, (i for i in self.frame.windows if 0 < i <= last), by_node, seen)

    def minimum(self, finished: LinearBound, *, overwrite: bool = False) -> Tensor:
        coefficients = finished.pending[0] * self._masks[0] if 0 in self._masks else finished.pending[0]
        return finished.offset + self.region.minimum(coefficients, self._roundoff, overwrite=overwrite)

    def bound(self, rows: Tensor, parameters: Tensor | None = None) -> Tensor:
        """(B, S). Parameters found in float32 are brought into range first."""
        if parameters is not None:
            parameters = parameters.to(rows.dtype).nan_to_num(0, 0, 0).clamp(self.joined("least"), self.joined("most"))
        return self.estimate(rows, parameters).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def estimate(self, rows: Tensor, parameters: Tensor | None) -> Tensor:
        """For parameters that are taken to be in range."""
        return self.minimum(self.finish(self.begin(rows), parameters), overwrite=bool(self.relaxations))

    def follow(
        self, finished: LinearBound, gradient: Tensor | None = None, *, to_target: bool = False
    ) -> dict[int, Tensor]:
        """Run the lines of the last walk forwards from its worst input. Fills `gradient`, and returns the values."""
        values = {0: self.region.minimiser(finished.pending[0].to(finished.offset.dtype))}
        gradients = {} if gradient is None else self.by_node(gradient)
        last, shape = self.frame.target if to_target else max(self.relaxations, default=0), values[0].shape[:2]
        for number in (i for i in reversed(self.frame.windows) if 0 < i <= last):
            node, needed = self.graph.nodes[number], self.frame.footprints[number]
            inputs = [moved(self._maps(values[i], i), self.frame.windows[i], needed) for i in node.inputs]
            if isinstance(node.op, Linear):
                value = node.op.apply(inputs).reshape(*shape, -1)
                value = value + self._biases[number] if number in self._biases else value
            else:
                value = self.relaxations[number].push(inputs[0].reshape(*shape, -1), gradients.get(number))
            values[number] = value * self._masks[number] if number in self._masks else value
        return values

    def _walk(
        self,
        start: LinearBound,
        numbers: Iterable[int],
        parameters: dict[int, Tensor],
        seen: dict[int, Tensor] | None = None,
    ) -> LinearBound:
        pending, offset = dict(start.pending), start.offset
        for number in numbers:
            node, coefficients = self.graph.nodes[number], pending.pop(number).to(offset.dtype)
            if number in self._masks:
                coefficients = coefficients * self._masks[number]
            if seen is not None:
                seen[number] = coefficients
            if isinstance(node.op, Linear):
                pulled = node.op.transpose(
                    coefficients if isinstance(node.op, Dense) else self._maps(coefficients, number)
                )
                if number in self._biases:
                    offset = offset + dot(coefficients, self._biases[number])
            else:
                through, gained = self.relaxations[number].pull(coefficients, parameters.get(number))
                pulled, offset = [self._maps(through, number)], offset + gained
            for source, share in zip(node.inputs, pulled, strict=True):
                share = moved(share, self.frame.footprints[number], self.frame.windows[source]).reshape(
                    *offset.shape, -1
                )
                pending[source] = pending[source] + share if source in pending else share
        return LinearBound(pending, offset)

    def _feels_padding(self, number: int) -> bool:
        """Padding is zero, not a unit. For a ReLU, or an input box, the box [0, 0] says that without a mask."""
        op = self.graph.nodes[number].op
        return self.region.ball is not None if op is None else not (isinstance(op, ReLU) and op.leak == 0)

    def _maps(self, values: Tensor, node: int) -> Tensor:
        return values.reshape(-1, *self.frame.shapes[node])


Guess = Callable[[BackwardBounds, Tensor], Tensor]
"""(a relaxed network, rows on its output) -> parameters for its relaxations."""
