"""A network's strided first layer, as a wider layer over blocks of pixels. Three channels starve a tensor core."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from medrobust.engine.convolution import Geometry, Pair

_ACROSS = 4
_CHANNEL_MULTIPLE = 8
_DENSE = Geometry((1, 1), (0, 0), (1, 1), 1)

Convolve = Callable[[Tensor, Tensor, Tensor | None, Geometry], Tensor]


def stem_over_blocks(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Pair, convolve: Convolve) -> Tensor:
    """The stride-2 convolution. Each block gives several outputs of a row, which channels-last holds side by side."""
    (count, _, height, width), (outputs, _, tall, wide), (top, left) = x.shape, weight.shape, padding
    rows, columns = (height + 2 * top - tall) // 2 + 1, (width + 2 * left - wide) // 2 + 1
    block = 2 * _ACROSS
    groups, taps_down, taps_across = -(-columns // _ACROSS), -(-tall // 2), -(-(wide + block - 2) // block)

    def as_blocks(maps: Tensor) -> Tensor:
        blocks = maps.unflatten(3, (-1, block)).unflatten(2, (-1, 2)).permute(0, 2, 4, 3, 5, 1).flatten(3)
        blocks = F.pad(blocks, (0, -blocks.shape[3] % _CHANNEL_MULTIPLE))
        return blocks.contiguous().permute(0, 3, 1, 2)

    kernels = [F.pad(weight, (n, taps_across * block - wide - n, 0, tall % 2)) for n in range(0, block, 2)]
    edges = (left, (groups + taps_across - 1) * block - width - left, top, 2 * (rows + taps_down - 1) - height - top)
    biases = None if bias is None else bias.repeat(_ACROSS)
    output = convolve(as_blocks(F.pad(x, edges)), as_blocks(torch.cat(kernels)), biases, _DENSE)
    return output.permute(0, 2, 3, 1).reshape(count, rows, -1, outputs)[:, :, :columns].permute(0, 3, 1, 2)
