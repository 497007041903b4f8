"""Networks made for proofs: shallow, with only ReLUs, initialised so that IBP bounds do not grow with depth."""

import math

from torch import Tensor, nn


class _FlattenByPosition(nn.Module):
    """Channels last, as the engine and the bounds hold them, so that nothing is moved."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def conv_block(inputs: int, outputs: int, kernel: int, stride: int, *, inplace: bool = False) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    return [layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace)]


def convolutional(channels: int, size: int, classes: int, *, width: int, deep: bool) -> nn.Sequential:
    """Strided convolutions down to at most 8 x 8, then a dense layer."""
    stride = 2 if size < 48 else 4 if size < 160 else 8
    layers, size = conv_block(channels, width, max(4, stride), stride), size // stride
    inputs = width
    while size > 8:
        layers += conv_block(inputs, 2 * width, 4, 2)
        inputs, size = 2 * width, size // 2
    if deep:
        layers += conv_block(inputs, inputs, 3, 1)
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
    """IBP initialisation (Shi et al., 2021, arXiv:2103.17268).

    With a standard deviation of √(2π)/fan-in, a layer and its ReLU keep an interval's width.
    """
    for layer in layers[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())
    return nn.Sequential(*layers)
