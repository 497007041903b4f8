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


def rivals_of(y: Tensor, classes: int) -> Tensor:
    """(N, K − 1): the other classes, counting on from the true one."""
    return (y[:, None] + torch.arange(1, classes, device=y.device)) % classes


def class_margins(output: Tensor, y: Tensor) -> Tensor:
    """(N, K − 1): the margin over each rival: the true class's score less that class's."""
    scores = class_scores(output)
    return scores.gather(1, y[:, None]) - scores.gather(1, rivals_of(y, scores.shape[1]))


def margin_spec(y: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    """(N, K − 1, K): the specification matrix C, whose product with the scores is the margin over each rival."""
    identity = torch.eye(classes, dtype=dtype, device=y.device)
    return identity[y][:, None] - identity[rivals_of(y, classes)]


def cross_entropy(margins: Tensor) -> Tensor:
    """Each image's loss, (N,), from its margins over the other classes, or from lower bounds on them."""
    return torch.cat([torch.zeros_like(margins[..., :1]), -margins], -1).logsumexp(-1)


def log_odds(output: Tensor, of: Tensor) -> Tensor:
    """The log odds of the class `of` against all the others, (N,)."""
    scores = class_scores(output)
    return scores.gather(1, of[:, None]).squeeze(1) - scores.scatter(1, of[:, None], -torch.inf).logsumexp(1)


def nearest_rivals(scores: Tensor, y: Tensor, most: int) -> Tensor:
    """(N, at most `most`): the other classes, by falling score."""
    return scores.scatter(1, y[:, None], -torch.inf).topk(min(most, scores.shape[1] - 1)).indices


def kl_divergence(output: Tensor, other: Tensor) -> Tensor:
    """KL(p ‖ q) of two outputs' class probabilities, (N,)."""
    p, q = (class_scores(scores).log_softmax(1) for scores in (output, other))
    return (p.exp() * (p - q)).sum(1)
