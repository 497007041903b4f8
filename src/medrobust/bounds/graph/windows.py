"""The part of a feature map that one position further on can see."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Span(NamedTuple):
    """Along one axis, the site at position p sees `size` positions from `start + p * step`."""

    size: int
    step: int
    start: int

    def through(self, kernel: int, stride: int, padding: int) -> "Span":
        return Span((self.size - 1) * stride + kernel, self.step * stride, self.start * stride - padding)

    def joined(self, other: "Span") -> "Span":
        start = min(self.start, other.start)
        return Span(max(self.start + self.size, other.start + other.size) - start, self.step, start)


MapWindow = tuple[Span, Span]


def whole(shape: tuple[int, ...]) -> MapWindow | None:
    """All of a feature map, whatever the site. A flat value has no window."""
    return (Span(shape[0], 0, 0), Span(shape[1], 0, 0)) if len(shape) == 3 else None


def moved(values: Tensor, source: MapWindow | None, target: MapWindow | None) -> Tensor:
    """(M, h, w, C) over one window, cut or padded with zeros to cover another."""
    if source is None or target is None or source == target:
        return values
    top, left = (old.start - new.start for old, new in zip(source, target, strict=True))
    bottom, right = target[0].size - source[0].size - top, target[1].size - source[1].size - left
    if max(top, left, bottom, right) <= 0:
        return values[:, -top : source[0].size + bottom, -left : source[1].size + right]
    return F.pad(values, (0, 0, left, right, top, bottom))
