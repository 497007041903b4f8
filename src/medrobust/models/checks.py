"""Refusing tensors on which ε, or a verdict, would mean something other than the user thinks."""

import torch
from torch import Tensor

from medrobust.errors import InputError


def require_images(x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dim() < 2:
        raise InputError("Images must be a floating-point tensor of shape (N, C, H, W), with values in [0, 1].")
    if x.numel():
        low, high = (float(value) for value in torch.aminmax(x.detach()))
        if not 0 <= low <= high <= 1:
            raise InputError(
                f"Images must lie in [0, 1], but these run from {low:g} to {high:g}. "
                "Put any normalisation inside the model, so that ε is in image units."
            )


def require_labels(y: Tensor, count: int) -> Tensor:
    """The labels as a (N,) tensor of class numbers."""
    y = torch.as_tensor(y)
    if y.numel() != count:
        raise InputError(f"Expected one label for each of {count} images, but the labels have shape {tuple(y.shape)}.")
    numbers = y.reshape(-1).long()
    if (numbers != y.reshape(-1)).any() or (numbers < 0).any():
        raise InputError("Labels must be class numbers: 0, 1, 2 and so on.")
    return numbers
