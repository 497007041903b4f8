"""Batch norm with fixed statistics is an affine map, which the layer before it can absorb."""

import torch
from torch import Tensor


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
    scale = torch.rsqrt(variance + eps)
    if gain is not None:
        scale = scale * gain
    offset = scale * (-mean if bias is None else bias - mean)
    return weight * scale.view(-1, *[1] * (weight.dim() - 1)), offset if shift is None else offset + shift
