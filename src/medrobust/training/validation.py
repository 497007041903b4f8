"""Scoring each epoch on validation data, the only data that model choice sees."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medrobust import parallel
from medrobust.attacks.criteria import untargeted
from medrobust.attacks.pgd import PGD
from medrobust.data.batches import balanced_order
from medrobust.data.dataset import Dataset
from medrobust.devices import seeded
from medrobust.engine import Frozen, InferenceOptimiser
from medrobust.metrics.classification import balanced_accuracy, has_collapsed
from medrobust.models.margin import margin
from medrobust.objectives import Objective
from medrobust.training.recipe import Recipe

# Enough steps to see through a model that resists only single steps.
_ATTACK = PGD(steps=3, rel_step_size=0.5)
_ATTACK_SHARE_OF_EPOCH = 0.06
_LEAST_ATTACKED = 64
_LEAST_BOUNDED = 2000


class Scores(NamedTuple):
    """Balanced over the classes. They guide training and are never reported as robustness."""

    val_loss: float
    val_accuracy: float
    val_robust: float | None
    """Under the objective's own trial."""
    collapsed: bool

    @property
    def merit(self) -> tuple[bool, float]:
        """Higher is better. Clean accuracy counts too, since giving up on it is the easiest way to be robust."""
        return not self.collapsed, self.val_accuracy + (self.val_robust or 0)

    def row(self, trial: str) -> dict[str, float | None]:
        row = self._asdict() | {"val_attacked": None, f"val_{trial}": self.val_robust}
        return {name: value for name, value in row.items() if name != "val_robust"}


class Validator:
    def __init__(
        self, data: Dataset, objective: Objective, recipe: Recipe, device: torch.device, *, fast: bool
    ) -> None:
        self._data, self._device, self._batch_size = data, device, recipe.batch_size // parallel.world_size()
        self._objective, self._threat = objective, objective.threat if objective.is_robust else None
        epoch_passes = recipe.steps_per_epoch * recipe.batch_size * objective.passes
        affordable = max(_LEAST_ATTACKED, int(_ATTACK_SHARE_OF_EPOCH * epoch_passes / (_ATTACK.passes + 1)))
        if objective.trial != "attacked":  # these cost less than learning from the image would
            affordable = max(affordable, _LEAST_BOUNDED)
        with seeded(0, device):  # the same images each epoch, so that epochs compare
            picked = np.unique(balanced_order(data.labels, affordable).numpy())
        self._tried = data if affordable >= len(data) else data.subset(picked)
        passes = len(data) + (len(self._tried) * _ATTACK.passes if self._threat else 0)
        self._freezer = InferenceOptimiser(fast=fast, planned_passes=recipe.epochs * passes / recipe.batch_size)

    @torch.no_grad()
    def score(self, model: nn.Module) -> Scores:
        data, robust = self._data, None
        with self._freezer.freeze(model, data.images(slice(self._batch_size), self._device)) as net:
            scores = self._over(data, lambda rows: net(data.images(rows, self._device)))
            if self._threat:
                held = self._over(self._tried, partial(self._survives, model, net))
                robust = balanced_accuracy(held.numpy(), self._tried.labels.numpy())
        labels = data.labels
        weights = 1 / labels.bincount(minlength=scores.shape[1]).clamp_min(1).to(scores.dtype)
        return Scores(
            float(F.cross_entropy(scores, labels, weights)),
            balanced_accuracy((margin(scores, labels) > 0).numpy(), labels.numpy()),
            robust,
            has_collapsed(scores.argmax(1).numpy(), labels.numpy()),
        )

    def _survives(self, model: nn.Module, net: Frozen, rows: slice) -> Tensor:
        assert self._threat
        x, y = self._tried.images(rows, self._device), self._tried.labels[rows].to(self._device)
        if self._objective.trial != "attacked":
            self._objective.threat = self._threat
            return self._objective.survives(model, x, y)
        attempt = _ATTACK.search(net, x, x, untargeted(y), self._threat, stop_early=True)
        survived = attempt.least_margin > 0
        if survived.any():
            survived[survived.clone()] = margin(net(attempt.points[survived]), y[survived]) > 0
        return survived

    def _over(self, data: Dataset, work: Callable[[slice], Tensor]) -> Tensor:
        starts = range(0, len(data), self._batch_size)
        return torch.cat(
            list(parallel.map_over_ranks(lambda row: work(slice(row, row + self._batch_size)).cpu(), starts))
        )
