"""Defensive distillation: a baseline that is known to be weak."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medrobust.engine import Exact, Network
from medrobust.errors import require_positive
from medrobust.models.heads import find_head
from medrobust.models.margin import class_scores
from medrobust.objectives.base import Objective, as_argument, unwrapped
from medrobust.threats import Threat


class Distill(Objective):
    """Defensive distillation (Papernot et al., 2016, arXiv:1511.04508): cross-entropy against a teacher's soft labels.

    It only saturates the softmax, which is gradient masking and not robustness.

    Args:
        threat: Ignored. It is there so that every objective can be built alike.
        teacher: A trained model, which is copied. By default the first model to be trained with this objective becomes
            the teacher: its logits are multiplied by the temperature, in place, as if it had been trained at that
            temperature, and the student goes on from those weights.
        temperature: Both networks' logits are divided by it.
        fast: False turns the engine off.

    Raises:
        InputError: If the temperature is not above zero.
    """

    is_robust = False
    has_teacher = True

    def __init__(
        self,
        threat: Threat | None = None,
        teacher: nn.Module | None = None,
        temperature: float = 100,
        *,
        fast: bool = True,
    ) -> None:
        super().__init__(threat or Threat(0.0), fast=fast)
        require_positive(temperature=temperature)
        self.temperature = temperature
        self.teacher = None if teacher is None else copy.deepcopy(teacher).requires_grad_(False)

    @torch.no_grad()
    def bind(self, model: nn.Module, x: Tensor) -> None:
        if self.teacher is None:
            last = [layer for layer in find_head(unwrapped(model), x) if isinstance(layer, nn.Linear)][-1]
            for parameter in last.parameters():
                parameter.mul_(self.temperature)
            self.teacher = copy.deepcopy(unwrapped(model)).requires_grad_(False)

    def arguments(self, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        self.bind(model, x)
        assert self.teacher is not None
        soft_labels = (class_scores(Exact(self.teacher)(x)) / self.temperature).softmax(1)
        return *super().arguments(model, x, soft_labels), as_argument(self.temperature, x)

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        return F.cross_entropy(class_scores(network(x)) / others[0], y)  # others[0] is the temperature
