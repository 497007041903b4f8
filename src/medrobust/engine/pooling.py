"""Max pooling's gradient, written so that the compiler reads memory in order."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from medrobust.engine.convolution import pair


def max_pool_gradient(
    upstream: Tensor,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Any:
    """Each stride-sized block of the input lies in the same few windows, so each of those is one shifted read."""
    kernel, step, pad = pair(kernel_size), pair(stride or kernel_size), pair(padding)
    if x.dim() != 4 or pair(dilation) != (1, 1) or max(kernel) > 2 * min(step):
        return NotImplemented
    (count, channels, height, width), windows = x.shape, upstream.shape[2:]
    blocks = -(-height // step[0]), -(-width // step[1])
    rows = torch.arange(blocks[0] * step[0], dtype=torch.int32, device=x.device).view(-1, step[0], 1, 1, 1)
    columns = torch.arange(blocks[1] * step[1], dtype=torch.int32, device=x.device).view(-1, step[1], 1)
    shifts = [range(-pad[axis] // step[axis], (kernel[axis] - 1 - pad[axis]) // step[axis] + 1) for axis in (0, 1)]

    def shifted(values: Tensor, down: int, across: int) -> Tensor:
        edges = (0, 0, across, blocks[1] - windows[1] - across, down, blocks[0] - windows[0] - down)
        return F.pad(values.permute(0, 2, 3, 1), edges)[:, :, None, :, None]

    places = rows * width + columns
    parts = [torch.where(shifted(indices.int(), *s) == places, shifted(upstream, *s), 0) for s in product(*shifts)]
    total = sum(parts[1:], parts[0]).reshape(count, blocks[0] * step[0], blocks[1] * step[1], channels)
    gradient = total[:, :height, :width].permute(0, 3, 1, 2)
    is_channels_last = x.stride(1) == 1 < channels
    return gradient.contiguous(memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)


GPU_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.max_pool2d_with_indices_backward.default: max_pool_gradient
}
