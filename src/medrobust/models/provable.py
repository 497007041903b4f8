"""Networks made for proofs: shallow, with only ReLUs, and drawn so that intervals do not grow from layer to layer."""

import math

from torch import Tensor, nn


class _FlattenByPosition(nn.Module):
    """Channels last, as the engine and the bounds hold them, so that nothing is moved."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def convolutional(channels: int, size: int, classes: int, *, width: int, deep: bool) -> nn.Sequential:
    """Strided convolutions down to at most 8 x 8, then a dense layer."""

    def block(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
        layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
        return [layer, nn.BatchNorm2d(outputs), nn.ReLU()]

    stride = 2 if size < 48 else 4 if size < 160 else 8
    layers, size = block(channels, width, max(4, stride), stride), size // stride
    inputs = width
    while size > 8:
        layers += block(inputs, 2 * width, 4, 2)
        inputs, size = 2 * width, size // 2
    if deep:
        layers += block(inputs, inputs, 3, 1)
    return _initialised([*layers, _FlattenByPosition(), *_head(inputs * size**2, [8 * width], classes)])


def dense(channels: int, size: int, classes: int) -> nn.Sequential:
    return _initialised([_FlattenByPosition(), *_head(channels * size**2, [64, 64], classes)])


def _head(inputs: int, widths: list[int], classes: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width in widths:
        layers += [nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()]
        inputs = width
    return [*layers, nn.Linear(inputs, classes)]


def _initialised(layers: list[nn.Module]) -> nn.Sequential:
    """Shi et al. (2021): with a deviation of √(2π)/fan-in, a layer and its ReLU keep an interval's width."""
    for layer in layers[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())
    return nn.Sequential(*layers)
