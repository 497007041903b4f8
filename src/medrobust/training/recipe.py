"""How a model is trained: the settings, the presets behind them, and the schedules they imply."""

import math
from dataclasses import dataclass
from typing import Any, TypedDict

from medrobust.data.batches import AUGMENTATIONS
from medrobust.data.dataset import Dataset
from medrobust.errors import InputError, require_choice, require_positive
from medrobust.models.architectures import WITHOUT_WEIGHTS, default_architecture
from medrobust.objectives import Objective
from medrobust.objectives.base import TrainingDefaults

PRESETS = ("default", "thesis")
THESIS_SIZE = 223
THESIS_EPS = 0.001

_MANY_IMAGES = 10_000
_RAMP_SHARE = 0.4
_HOT_START_SHARE = 0.3
_THESIS_PACE = TrainingDefaults(most_epochs=10, rate=0.01, pretrained_rate=0.01, grey_augment="none")


class Choices(TypedDict, total=False):
    """What a user may set. None leaves the choice to the preset."""

    arch: str | None
    pretrained: bool | None
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    augment: str | None
    bound_weight: float | None
    temper: float | None
    rivals: int | None


@dataclass(frozen=True)
class Recipe:
    preset: str
    arch: str
    pretrained: bool
    epochs: int
    batch_size: int
    steps_per_epoch: int
    learning_rate: float
    augment: str
    gradient_clip: float = 1.0
    bound_weight: float | None = None
    temper: float | None = None
    rivals: int | None = None
    warm_up: float | None = None
    averages: bool | None = None

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def is_thesis(self) -> bool:
        return self.preset == "thesis"

    def rate_at(self, step: int) -> float:
        decay = 1 if self.is_thesis else (1 + math.cos(math.pi * step / self.steps)) / 2
        rise = min(1.0, (step + 1) / (self.warm_up * self.steps)) if self.warm_up else 1
        return self.learning_rate * decay * rise

    def eps_share_at(self, step: int) -> float:
        if self.is_thesis:
            return 0.1 if step // self.steps_per_epoch < round(_HOT_START_SHARE * self.epochs) else 1.0
        return min(1.0, (step + 1) / (_RAMP_SHARE * self.steps))


def make_recipe(preset: str, train: Dataset, choices: Choices, method: type[Objective]) -> Recipe:
    require_choice("preset", preset, PRESETS)
    if unknown := set(choices) - set(Choices.__annotations__):
        raise TypeError(f"Unknown training options: {', '.join(sorted(unknown))}")
    chosen: dict[str, Any] = {name: value for name, value in choices.items() if value is not None}
    require_positive(
        number_of_epochs=chosen.get("epochs"),
        batch_size=chosen.get("batch_size"),
        learning_rate=chosen.get("learning_rate"),
    )
    thesis = preset == "thesis"
    suited = (len(train) >= _MANY_IMAGES and method.architecture_for_many) or method.architecture
    arch = chosen.get("arch", suited or ("thesis-resnet18" if thesis else default_architecture(train.size)))
    pretrained = chosen.get("pretrained", True) and arch not in WITHOUT_WEIGHTS
    batch_size = min(chosen.get("batch_size", 128 if thesis else 64), len(train))
    if batch_size < 2:
        raise InputError("The batch size must be at least 2, since batch norm learns from a batch.")
    steps_per_epoch = round(len(train) / batch_size)
    pace = _THESIS_PACE if thesis else method.pace
    enough = min(pace.most_epochs, max(pace.least_epochs, math.ceil(pace.least_steps / steps_per_epoch)))
    epochs = chosen.get("epochs", enough)
    rate = chosen.get("learning_rate", pace.pretrained_rate if pretrained else pace.rate)
    augment = chosen.get("augment", pace.colour_augment if train.store.has_colour else pace.grey_augment)
    require_choice("augmentation", augment, AUGMENTATIONS)
    # In a study each of these applies to the methods that have it.
    own: dict[str, Any] = {name: chosen.get(name) for name in method.options} | {
        "warm_up": pace.warm_up,
        "averages": pace.averages,
    }
    return Recipe(preset, arch, pretrained, epochs, batch_size, steps_per_epoch, rate, augment, **own)
