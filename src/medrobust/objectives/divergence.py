"""Methods that tie the attacked answer to the clean one: TRADES (Zhang et al., 2019) and MART (Wang et al., 2020)."""

import torch.nn.functional as F
from torch import Tensor, nn

from medrobust.attacks.criteria import Criterion, divergence
from medrobust.engine import Frozen, Network, Traits
from medrobust.models.margin import class_scores, kl_divergence, log_odds, nearest_rivals
from medrobust.objectives.adversarial import PGD
from medrobust.objectives.base import as_argument
from medrobust.threats import Threat


class _Paired(PGD):
    """The loss sees each image both clean and attacked."""

    traits = Traits(6)

    def __init__(self, threat: Threat, beta: float = 6.0, steps: int = 10, *, fast: bool = True) -> None:
        super().__init__(threat, steps, rel_step_size=min(1, 2.5 / steps), random_start=True, fast=fast)
        self.beta = beta

    def arguments(self, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return *super().arguments(model, x, y), x, as_argument(self.beta, x)


class TRADES(_Paired):
    """`CE(x) + β·KL(p(x) ‖ p(x'))`, with x' maximising the divergence."""

    def goal(self, frozen: Frozen, x: Tensor, y: Tensor) -> Criterion:
        return divergence(frozen(x))

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        clean, beta = class_scores(network(others[0])), others[1]
        return F.cross_entropy(clean, y) + beta * kl_divergence(clean, network(x)).mean()


class MART(_Paired):
    """`−log p_y(x') − log(1 − max_{k≠y} p_k(x')) + β·(1 − p_y(x))·KL(p(x) ‖ p(x'))`."""

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        clean, attacked, beta = class_scores(network(others[0])), class_scores(network(x)), others[1]
        rival = F.softplus(log_odds(attacked, nearest_rivals(attacked, y, 1).squeeze(1)))  # −log(1 − p), stably
        doubt = (-log_odds(clean, y)).sigmoid()
        return F.cross_entropy(attacked, y) + (rival + beta * doubt * kl_divergence(clean, attacked)).mean()
