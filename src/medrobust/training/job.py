"""One model to train: from a method's name and the data to a finished Classifier."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from medrobust.data.classes import require_positive_class
from medrobust.data.dataset import Dataset
from medrobust.data.loading import prepared_as
from medrobust.data.splits import Splits, make_splits
from medrobust.devices import autotuned, seeded
from medrobust.engine import Exact
from medrobust.errors import InputError, require_choice
from medrobust.models.classifier import Classifier
from medrobust.models.record import Record
from medrobust.objectives import OBJECTIVES, Objective
from medrobust.progress import Progress
from medrobust.threat import Threat
from medrobust.training.folder import RunFolder
from medrobust.training.loop import Trainer
from medrobust.training.recipe import THESIS_EPS, THESIS_SIZE, Choices, Recipe, make_recipe


class Trained(NamedTuple):
    model: Classifier
    history: list[dict[str, Any]]
    chosen_epoch: int

    @property
    def collapsed(self) -> bool:
        return bool(self.history[self.chosen_epoch - 1]["collapsed"])


@dataclass(frozen=True)
class Job:
    method: str
    threat: Threat
    splits: Splits
    recipe: Recipe
    seed: int
    fast: bool

    @classmethod
    def plan(
        cls,
        data: Dataset,
        method: str,
        threat: Threat | None,
        *,
        preset: str,
        choices: Choices,
        seed: int,
        resplit: bool,
        fast: bool,
    ) -> "Job":
        """`method` may name its own ball, as in `arub:l1`. Every setting is checked here, before any work."""
        name, threat = resolve_method(method, threat, preset)
        require_positive_class(data.classes, data.positive)
        if not 0 <= seed < 2**63:
            raise InputError(f"The seed must be a whole number from 0 to 2^63, not {seed}.")
        splits = make_splits(data, seed, resplit=resplit)
        return cls(name, threat, splits, make_recipe(preset, splits.train, choices), seed, fast)

    @property
    def settings(self) -> dict[str, Any]:
        train, val, _ = self.splits
        threat = {"eps": float(self.threat.eps), "norm": self.threat.norm}
        data = {"size": train.size, "positive": train.positive, "data": f"{train.digest[:16]}{val.digest[:16]}"}
        return {"method": self.method, **threat, **asdict(self.recipe), "seed": self.seed, "fast": self.fast, **data}

    @property
    def description(self) -> str:
        train, val, test = self.splits
        groups = "groups kept together" if train.rows.group.ne("").any() else "no patient or lesion groups given"
        classes = ", ".join(f"{name} (positive)" if name == train.positive else name for name in train.classes)
        return (
            f"{train.name}: {len(train)} training, {len(val)} validation and {len(test)} test images; {groups}\n"
            f"Classes: {classes}\n"
            f"{self.recipe.arch} at {train.size} px, {self.recipe.epochs} epochs of {self.recipe.steps_per_epoch} steps"
        )

    def objective(self) -> Objective:
        return OBJECTIVES[self.method](self.threat, fast=self.fast)

    def run(self, out: Path | None, device: torch.device, progress: Progress, title: str) -> Trained:
        """With `out`, the same job goes on from its last checkpoint there, or just loads its finished model."""
        folder = RunFolder(out, self.settings) if out else None
        if finished := folder and folder.finished():
            progress.say(f"{title}: already trained")
            trained = Trained(finished[0].to(device), **finished[1])
        else:
            with seeded(self.seed, device):
                model, objective = self.new_model(), self.objective()
            trainer = Trainer(model, objective, self.recipe, device, fast=self.fast)
            with torch.enable_grad(), autotuned():
                outcome = trainer.fit(self.splits, self.seed, folder, progress, title)
            model.to(memory_format=torch.contiguous_format).eval()
            if folder:
                folder.finish(model, outcome)
            trained = Trained(model, **outcome)
        if trained.collapsed:
            progress.warn(f"{title} collapsed: it gives nearly every image the same class. Try a smaller ε.")
        return trained

    def new_model(self) -> Classifier:
        train, val, _ = self.splits
        model = Classifier(
            self.recipe.arch,
            train.classes,
            size=train.size,
            channels=train.channels,
            positive=train.positive,
            pretrained=self.recipe.pretrained,
        )
        try:
            Exact(model)(train.images(slice(2)))
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"{self.recipe.arch} cannot take images of {train.size} pixels: {error}") from error
        # The validation images chose the epoch, so they are no fairer a test than the training images.
        model.record = Record.of(pd.concat([train.rows, val.rows]))
        return model


def resolve_method(method: str, threat: Threat | None, preset: str) -> tuple[str, Threat]:
    name, _, norm = method.partition(":")
    require_choice("method", name, OBJECTIVES)
    if threat is None and preset == "thesis":
        threat = Threat(THESIS_EPS)
    if not OBJECTIVES[name].is_robust:
        return name, Threat(0.0, norm or "linf")
    if threat is None or not threat.eps > 0:
        raise InputError(f"The method {name} needs an ε above zero to train against, such as --eps 1/255.")
    threat = Threat(float(threat.eps), norm or threat.norm)
    threat.require_plausible()
    return name, threat


def prepared_for(preset: str, data: Dataset, progress: Progress) -> Dataset:
    """The thesis's models take RGB at 223 pixels, unless the user chose a size."""
    if preset != "thesis":
        return data
    return prepared_as(data, data.size if data.size_was_chosen else THESIS_SIZE, 3, progress)
