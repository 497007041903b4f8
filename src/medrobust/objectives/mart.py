"""Misclassification-aware adversarial training (MART)."""

import torch.nn.functional as F
from torch import Tensor

from medrobust.engine import Network
from medrobust.models.margin import class_scores, kl_divergence, log_odds, nearest_rivals
from medrobust.objectives.pgd import RegularisedPGD


class MART(RegularisedPGD):
    """MART (Wang et al., 2020, "Improving adversarial robustness requires revisiting misclassified examples").

    The loss is `−log p_y(x') − log(1 − max_{k≠y} p_k(x')) + β·(1 − p_y(x))·KL(p(x) ‖ p(x'))`, with x' from PGD.

    Args:
        threat: The perturbations to train against.
        beta: β, the weight of the KL term.
        steps: The number of PGD steps, from a random start. They add up to 2.5ε, and none is longer than ε.
        fast: False turns the engine off.

    Raises:
        InputError: If `steps` is not above zero.
    """

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        clean, attacked, beta = class_scores(network(others[0])), class_scores(network(x)), others[1]
        boost = F.softplus(log_odds(attacked, nearest_rivals(attacked, y, 1).squeeze(1)))  # −log(1 − p), stably
        p_wrong = (-log_odds(clean, y)).sigmoid()
        return F.cross_entropy(attacked, y) + (boost + beta * p_wrong * kl_divergence(clean, attacked)).mean()
