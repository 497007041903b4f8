"""TRADES: clean cross-entropy, regularised by the KL divergence between the clean and the attacked output."""

import torch.nn.functional as F
from torch import Tensor

from medrobust.attacks.criteria import Criterion, divergence
from medrobust.engine import Frozen, Network
from medrobust.models.margin import class_scores, kl_divergence
from medrobust.objectives.pgd import RegularisedPGD


class TRADES(RegularisedPGD):
    """TRADES (Zhang et al., 2019, arXiv:1901.08573): `CE(x) + β·KL(p(x) ‖ p(x'))`, where x' maximises the divergence.

    Args:
        threat: The perturbations to train against.
        beta: β, the weight of the KL term.
        steps: The number of PGD steps, from a random start. They add up to 2.5ε, and none is longer than ε.
        fast: False turns the engine off.

    Raises:
        InputError: If `steps` is not above zero.
    """

    def _criterion(self, net: Frozen, x: Tensor, y: Tensor) -> Criterion:
        return divergence(net(x))

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        clean, beta = class_scores(network(others[0])), others[1]
        return F.cross_entropy(clean, y) + beta * kl_divergence(clean, network(x)).mean()
