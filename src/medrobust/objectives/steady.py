"""The default method: what did best on validation data, among those that cost about as little as FGSM."""

import torch.nn.functional as F
from torch import Tensor

from medrobust.attacks.pgd import PGD as PGDAttack
from medrobust.engine import Network
from medrobust.models.margin import class_scores
from medrobust.objectives.base import GeneralizedCrossEntropy, TrainingDefaults
from medrobust.objectives.varied import Fast
from medrobust.threats import Threat


class Steady(Fast):
    """Tempered cross-entropy after one step of ε from the clean image, with `Fast`'s guard against overfitting it."""

    options = ("temper",)
    pace = TrainingDefaults(
        rate=3e-3, pretrained_rate=1e-3, warm_up=0.1, averages=True, colour_augment="turns+zooms", grey_augment="zooms"
    )

    def __init__(self, threat: Threat, *, temper: float = 0.5, fast: bool = True) -> None:
        super().__init__(threat, fast=fast)
        self.attack, self.tempered = PGDAttack(1), GeneralizedCrossEntropy(temper)

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        return self.tempered(F.cross_entropy(class_scores(network(x)), y, reduction="none")).mean()
