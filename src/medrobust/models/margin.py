"""The margin: the one number that every attack and objective works on."""

import torch
from torch import Tensor

from medrobust.errors import InputError


def class_scores(output: Tensor) -> Tensor:
    """A network's output as one score a class, (N, K). A single logit z becomes (0, z)."""
    if not isinstance(output, Tensor) or output.dim() not in (1, 2):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"The model must return logits of shape (N, classes) or (N,), not {found}.")
    if output.dim() == 2 and output.shape[1] > 1:
        return output
    logit = output.reshape(-1, 1)
    return torch.cat([torch.zeros_like(logit), logit], 1)


def margin(output: Tensor, y: Tensor) -> Tensor:
    """The true class's score less the best other's, (N,). Only a positive margin is correct."""
    scores = class_scores(output)
    label = y.reshape(-1, 1).long()
    rivals = scores.scatter(1, label, -torch.inf)
    # max, not amax: averaging the gradients of tied rivals could cancel them.
    return scores.gather(1, label).squeeze(1) - rivals.max(1).values
