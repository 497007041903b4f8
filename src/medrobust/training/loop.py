"""The one training loop. It never asks which method it runs."""

import math
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from medrobust import parallel
from medrobust.data.batches import AUGMENTATIONS, training_batches
from medrobust.data.dataset import Dataset
from medrobust.data.splits import Splits
from medrobust.devices import derived_seed, seeded
from medrobust.errors import InputError
from medrobust.objectives import Objective
from medrobust.progress import Progress, Task
from medrobust.training.folder import RunFolder, snapshot
from medrobust.training.recipe import Recipe
from medrobust.training.validation import Scores, Validator


class DivergedError(InputError):
    """The model has been put back as it was before that epoch, unless that was the first."""

    def __init__(self, epoch: int) -> None:
        super().__init__(epoch)
        self.epoch = epoch


class Trainer:
    def __init__(
        self, model: nn.Module, objective: Objective, recipe: Recipe, device: torch.device, *, fast: bool
    ) -> None:
        self.model = model.to(device).train()
        if fast:
            model.to(memory_format=torch.channels_last)
        self.objective = objective.to(device)
        self.recipe, self.device, self.fast = recipe, device, fast
        self._threat = objective.threat
        self._learned = nn.ModuleDict({"model": model, "objective": objective})
        self._parameters = [parameter for parameter in self._learned.parameters() if parameter.requires_grad]
        self._optimiser = (
            torch.optim.SGD(self._parameters, recipe.learning_rate, momentum=0.9, fused=fast or None)
            if recipe.is_thesis
            else torch.optim.AdamW(self._parameters, recipe.learning_rate, fused=fast or None)
        )
        objective.prepare(recipe.steps)
        if recipe.batch_size < 2 * parallel.world_size():
            raise InputError(
                f"{parallel.world_size()} processes need a --batch-size of at least {2 * parallel.world_size()}."
            )

    def step(self, number: int, x: Tensor, y: Tensor) -> Tensor:
        self.objective.threat = self._threat.with_eps(self._threat.eps * self.recipe.eps_share_at(number))
        self._optimiser.param_groups[0]["lr"] = self.recipe.rate_at(number)
        loss: Tensor = self.objective(self.model, x, y)
        loss.backward()
        loss = loss.detach()
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        parallel.all_reduce([loss, *gradients], len(x) / self.recipe.batch_size)
        nn.utils.clip_grad_norm_(self._parameters, self.recipe.gradient_clip, foreach=True)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return loss

    def fit(
        self, splits: Splits, seed: int, folder: RunFolder | None, progress: Progress, title: str
    ) -> dict[str, Any]:
        """Train, and leave the weights to keep in the model. Returns `history` and `chosen_epoch`."""
        recipe = self.recipe
        validator = Validator(splits.val, self.objective, recipe, self.device, fast=self.fast)
        history: list[dict[str, Any]] = []
        best: dict[str, Any] = {}
        weights = None
        if saved := folder and folder.resume():
            weights = saved["weights"]
            self._learned.load_state_dict(weights)
            self._optimiser.load_state_dict(saved["optimiser"])
            history, best = saved["history"], saved["best"]
            progress.say(f"{title}: resuming after epoch {len(history)}")

        with progress.task(title, (recipe.epochs - len(history)) * recipe.steps_per_epoch) as task:
            for epoch in range(len(history), recipe.epochs):
                started = time.perf_counter()
                # Each epoch has its own seed, so a resumed run draws what an unbroken one would.
                with seeded(derived_seed(seed, epoch), self.device):
                    loss = self._epoch(epoch, splits.train, seed, task)
                    before, weights = weights, snapshot(self._learned.state_dict())
                    if recipe.averages and self._is_candidate(epoch):
                        best = _averaged(best, weights) | {"epoch": epoch + 1}
                        if epoch + 1 == recipe.epochs:
                            self._learned.load_state_dict(best["weights"])  # so the last scores are the mean's
                    eps, scores = float(self.objective.threat.eps), validator.score(self.model)
                if not math.isfinite(loss + scores.val_loss):
                    if before:
                        self._learned.load_state_dict(before)
                    raise DivergedError(epoch + 1)

                if not recipe.averages and self._is_candidate(epoch) and (not best or scores.merit >= best["merit"]):
                    best = {"epoch": epoch + 1, "merit": scores.merit, "weights": weights}
                row = {"epoch": epoch + 1, "eps": eps, "loss": loss, **scores.row(self.objective.trial)}
                history = [*history, row | {"seconds": time.perf_counter() - started}]
                if folder and epoch + 1 < recipe.epochs:
                    optimiser = snapshot(self._optimiser.state_dict())
                    folder.checkpoint({"weights": weights, "optimiser": optimiser, "history": history, "best": best})
                outcome = _describe(loss, scores, self.objective.trial)
                progress.log(f"{title}  epoch {epoch + 1}/{recipe.epochs}  {outcome}", task)
        self._learned.load_state_dict(best["weights"])
        return {"chosen_epoch": best["epoch"], "history": history}

    def _epoch(self, epoch: int, train: Dataset, seed: int, task: Task) -> float:
        recipe, total = self.recipe, torch.zeros((), device=self.device)
        batches = partial(training_batches, train, recipe.batch_size, AUGMENTATIONS[recipe.augment], self.device)
        if epoch == 0 and not self.objective.keeps:
            # Attacks and validation use batch norm's running statistics, which do not yet describe these images.
            update_bn(batches(steps=1), self.model)
        numbered = enumerate(batches(steps=recipe.steps_per_epoch), epoch * recipe.steps_per_epoch)
        with seeded(derived_seed(seed, epoch, 1 + parallel.rank()), self.device):  # each process has noise of its own
            for number, (x, y) in numbered:
                total += self.step(number, x, y)
                task.advance()
        norms = [layer for layer in self.model.modules() if hasattr(layer, "running_var") and not self.objective.keeps]
        statistics = [buffer for layer in norms for buffer in layer.buffers() if buffer.is_floating_point()]
        parallel.all_reduce(statistics, 1 / parallel.world_size())
        return float(total) / recipe.steps_per_epoch

    def _is_candidate(self, epoch: int) -> bool:
        """The thesis keeps the last epoch. Otherwise any epoch that ran wholly at full ε may be chosen."""
        recipe = self.recipe
        is_last = epoch + 1 == recipe.epochs
        return is_last or (not recipe.is_thesis and recipe.eps_share_at(epoch * recipe.steps_per_epoch) == 1)


def _averaged(kept: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    count, mean = kept.get("count", 0) + 1, kept.get("weights", weights)
    mean = {name: mean[name].lerp(new, 1 / count) if new.is_floating_point() else new for name, new in weights.items()}
    return {"count": count, "weights": mean}


def _describe(loss: float, scores: Scores, trial: str) -> str:
    robust = "" if scores.val_robust is None else f", {trial} {scores.val_robust:.1%}"
    return f"loss {loss:.3f}  validation {scores.val_accuracy:.1%}{robust}{'  (one class)' * scores.collapsed}"
