"""A convolution whose input gradient, and that gradient's own derivative, are cheap.

PyTorch differentiates a convolution's input gradient with a kernel as large as the image. Here each of
the derivatives is one ordinary convolution pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]


def pair(size: int | Sequence[int]) -> Pair:
    return (size, size) if isinstance(size, int) else (int(size[0]), int(size[-1]))


@dataclass(frozen=True)
class Geometry:
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def gradients(self, upstream: Tensor, x: Tensor, weight: Tensor, *, of_input: bool) -> Tensor:
        """The gradient of the input or of the weight. The other one's values are not read."""
        wanted = [of_input, not of_input, False]
        both: tuple[Tensor, ...] = torch.ops.aten.convolution_backward(
            upstream, x, weight, None, self.stride, self.padding, self.dilation, False, [0, 0], self.groups, wanted
        )
        return both[0 if of_input else 1]

    def is_stem(self, weight: Tensor) -> bool:
        """A strided first layer: too few input channels to fill the processor's vectors on the way back."""
        return weight.shape[1] <= 4 and self.groups == 1 and self.stride == (2, 2) and self.dilation == (1, 1)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    # PyTorch keeps the weight's gradient, so that a gradient of the image alone never computes it.
    output = geometry.convolve(x.detach(), weight, bias)
    return _LinkToInput.apply(output, x, weight, geometry)  # type: ignore[no-any-return]


class _LinkToInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(x.detach(), weight)
        ctx.geometry = geometry
        ctx.mark_dirty(output)  # lets an in-place ReLU follow, without a copy
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        upstream = upstream.contiguous(memory_format=torch.channels_last)
        return upstream, _InputGradient.apply(upstream, weight, x, ctx.geometry), None, None


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, upstream: Tensor, weight: Tensor, x: Tensor, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(upstream, weight)
        ctx.geometry = geometry
        if geometry.is_stem(weight):
            return _stem_input_gradient(upstream, weight, x, geometry.padding)
        return geometry.gradients(upstream, x, weight, of_input=True)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor | None, ...]:
        upstream, weight = ctx.saved_tensors
        tangent = tangent.contiguous(memory_format=torch.channels_last)
        of_upstream = ctx.geometry.convolve(tangent, weight) if ctx.needs_input_grad[0] else None
        of_weight = (
            ctx.geometry.gradients(upstream, tangent, weight, of_input=False) if ctx.needs_input_grad[1] else None
        )
        return of_upstream, of_weight, None, None


def _stem_input_gradient(upstream: Tensor, weight: Tensor, x: Tensor, padding: Pair) -> Tensor:
    """A stride-2 convolution is a stride-1 convolution over the image's 2 x 2 blocks, with four times the channels."""
    kernel = F.pixel_unshuffle(F.pad(weight, (0, weight.shape[3] % 2, 0, weight.shape[2] % 2)), 2)
    channels = kernel.shape[1]
    if x.is_cuda:
        kernel = F.pad(kernel, (0, 0, 0, 0, 0, -channels % 8))  # tensor cores take channels in eights
    blocks = F.conv_transpose2d(upstream, kernel.contiguous(memory_format=torch.channels_last))
    padded = F.pixel_shuffle(blocks[:, :channels], 2)
    top, left = padding
    return F.pad(padded, (-left, x.shape[3] + left - padded.shape[3], -top, x.shape[2] + top - padded.shape[2]))
