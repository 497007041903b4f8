"""Receptive fields, so that CROWN's coefficients for a convolution are small patches (auto_LiRPA's "patches" mode).

A neuron of a feature map sees only a window of each earlier map. In a local field each row of a batch is a *site*,
one position in one image, and every tensor is cut to that site's patches. Otherwise a site is a whole image.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.bounds.graph import Graph, Linear
from medrobust.bounds.graph.windows import MapWindow, Span, whole

# A coefficient costs about this many multiplications to carry through an activation, being bound by memory.
_WORK_PER_COEFFICIENT = 60


class ReceptiveField(NamedTuple):
    target: int
    is_local: bool
    windows: dict[int, MapWindow | None]
    """For the target and each node that it depends on, latest first."""
    shapes: dict[int, tuple[int, ...]]
    footprints: dict[int, MapWindow | None]
    """The window of its inputs that each node reads."""
    work: float
    """Roughly the multiplications in the backward pass of one row of a spec."""

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def whole_field(graph: Graph, target: int) -> ReceptiveField:
    field = _field(graph, target, local=False)
    assert field
    return field


def cheapest_field(graph: Graph, target: int) -> ReceptiveField:
    local, everything = _field(graph, target, local=True), whole_field(graph, target)
    return local if local and local.work < everything.work else everything


def _field(graph: Graph, target: int, *, local: bool) -> ReceptiveField | None:
    start = (Span(1, 1, 0), Span(1, 1, 0)) if local else whole(graph.nodes[target].shape)
    pending: dict[int, MapWindow | None] = {target: start}
    windows, shapes, footprints, work = {}, {}, {}, 0
    while pending:
        number = max(pending)
        node, window = graph.nodes[number], pending.pop(number)
        needed = window and (node.op.footprint(window) if isinstance(node.op, Linear) else window)
        if local and (needed is None or len(node.shape) != 3):
            return None
        windows[number], footprints[number] = window, needed
        shapes[number] = (window[0].size, window[1].size, node.shape[2]) if window else node.shape
        work += math.prod(shapes[number][:-1]) * (node.op.work if isinstance(node.op, Linear) and node.op.mixes else 0)
        work += _WORK_PER_COEFFICIENT * math.prod(shapes[number])
        for source in node.inputs:
            other = pending.get(source)
            if not (local and needed):
                pending[source] = whole(graph.nodes[source].shape)
            elif other and (other[0].step, other[1].step) != (needed[0].step, needed[1].step):
                return None
            else:
                pending[source] = (needed[0].joined(other[0]), needed[1].joined(other[1])) if other else needed
    return ReceptiveField(target, local, windows, shapes, footprints, work)


class Patches:
    """Cuts (B, size) tensors down to (sites, size of window)."""

    def __init__(self, graph: Graph, field: ReceptiveField, numbers: Tensor | None = None) -> None:
        """`numbers` counts through images and, in a local field, the target's positions. None is every image."""
        self._graph, self._field = graph, field
        self._located: dict[object, tuple[Tensor, Tensor | None]] = {}
        self.images: Tensor | slice = slice(None) if numbers is None else numbers
        if field.is_local:
            assert numbers is not None
            height, width, _ = graph.nodes[field.target].shape
            self.images, self._position = numbers // (height * width), (numbers // width % height, numbers % width)

    def cut(self, node: int, values: Tensor) -> Tensor:
        """Zero outside the map. `values` may have one row, which serves every image."""
        if not self._field.is_local:
            return values if len(values) == 1 else values[self.images]
        height, width, channels = self._graph.nodes[node].shape
        indices, inside = self._locate(node)
        if len(values) > 1:
            indices = indices + (height * width * torch.as_tensor(self.images))[:, None]
        window = values.reshape(-1, channels).index_select(0, indices.flatten())
        if inside is not None:
            window.index_fill_(0, (~inside).flatten().nonzero().squeeze(1), 0)
        return window.view(len(indices), -1)

    def inside(self, node: int) -> Tensor | None:
        """(sites, size of window): whether a position is in the map and not its padding. None if all are."""
        inside = self._locate(node)[1] if self._field.is_local else None
        return None if inside is None else inside.repeat_interleave(self._graph.nodes[node].shape[2], 1)

    def _locate(self, node: int) -> tuple[Tensor, Tensor | None]:
        window, (height, width, _) = self._field.windows[node], self._graph.nodes[node].shape
        assert window
        if (key := (window, height, width)) not in self._located:  # a layer and its activation share theirs
            rows, columns = (
                (span.start + span.step * position)[:, None] + torch.arange(span.size, device=position.device)
                for span, position in zip(window, self._position, strict=True)
            )
            kept_rows, kept_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
            inside = ((rows == kept_rows)[:, :, None] & (columns == kept_columns)[:, None]).flatten(1)
            indices = (width * kept_rows[:, :, None] + kept_columns[:, None]).flatten(1)
            self._located[key] = indices, None if inside.all() else inside
        return self._located[key]
