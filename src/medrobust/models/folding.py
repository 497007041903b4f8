"""Batch norm with fixed statistics is an affine map, which the layer before it can absorb."""

import torch
from torch import Tensor


def batch_norm_scale(gain: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    """The factor by which batch norm multiplies each centred channel."""
    scale = torch.rsqrt(variance + eps)
    return scale if gain is None else scale * gain


def fold_batch_norm(
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of one layer equal to a convolution or dense layer followed by batch norm."""
    scale = batch_norm_scale(gain, variance, eps)
    offset = scale * (-mean if bias is None else bias - mean)
    return weight * scale.view(-1, *[1] * (weight.dim() - 1)), offset if shift is None else offset + shift
