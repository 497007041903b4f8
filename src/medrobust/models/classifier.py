"""A network together with everything needed to use it on images."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medrobust.data.options import Window
from medrobust.errors import InputError
from medrobust.models.architectures import Shape, build
from medrobust.models.grey import three_channels
from medrobust.models.storage.file import ModelFile, read_model_file, write_model_file
from medrobust.models.storage.record import Record


class Classifier(nn.Module):
    """Takes images in [0, 1], so ε is in image units, and returns one score a class.

    The highest score is the decision: the threshold is already counted in, so any attack works at that threshold.
    A model of three channels also takes grey images in one.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        arch: str,
        classes: Sequence[str],
        *,
        size: int,
        channels: int,
        positive: str | None = None,
        threshold: float = 0.5,
        window: Sequence[float] | None = None,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        if positive is not None and positive not in classes:
            raise InputError(f"The positive class {positive!r} is not one of {', '.join(classes)}.")
        self.arch = arch
        self.classes = tuple(classes)
        self.size = size
        self.channels = channels
        self.positive = positive
        self.threshold = threshold
        self.window = None if window is None else Window.read(window)
        """The one that its images were seen through, if the user gave one."""
        self.record: Record | None = None
        """What it was trained on, if that is known."""
        self.split_used: str | None = None
        """If medrobust trained it: "kept" if it left any declared test split alone, else "redrawn". Unlike the
        record, this goes into the model file."""
        self.attachments: dict[str, Tensor] = {}
        """Tensors that are saved with the model and mean nothing to it."""
        self.network, mean, std = build(arch, Shape(channels, size, len(classes)), pretrained=pretrained)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self._threshold_shift()

    def __call__(self, x: Tensor) -> Any:
        # Here and not in `forward`, so that hooks and subclasses see the channels that the model was made for.
        return super().__call__(three_channels(x) if self.channels == 3 else x)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self.channels, self.size, self.size):
            wanted = f"(N, {self.channels}, {self.size}, {self.size})"
            raise InputError(f"This model takes images of shape {wanted}, not {tuple(x.shape)}.")
        logits: Tensor = self.network((x - self.mean) / self.std)
        shift = self._threshold_shift()
        return logits - logits.new_tensor(shift) if any(shift) else logits

    def probabilities(self, scores: Tensor) -> Tensor:
        """The class probabilities behind `forward`'s scores."""
        return (scores + scores.new_tensor(self._threshold_shift())).softmax(1)

    def _threshold_shift(self) -> list[float]:
        if self.threshold == 0.5:
            return [0.0] * len(self.classes)
        if not 0 < self.threshold < 1 or len(self.classes) != 2 or self.positive is None:
            raise InputError("A threshold must lie between 0 and 1, and needs two classes, one of them positive.")
        log_odds = math.log(self.threshold / (1 - self.threshold))
        return [log_odds if name == self.positive else 0.0 for name in self.classes]

    def save(self, path: str | Path) -> None:
        """Write one .safetensors file and, beside it, the record of what the model was trained on."""
        write_model_file(Path(path), self.as_file())

    def as_file(self) -> ModelFile:
        """All that `save` keeps."""
        settings = {name: getattr(self, name) for name in _SETTINGS}
        if self.split_used != "kept":
            settings["split_used"] = self.split_used
        return ModelFile(settings, self.state_dict(), self.attachments, self.record)


_SETTINGS = ("arch", "classes", "size", "channels", "positive", "threshold", "window")


def load_classifier(path: str | Path) -> Classifier:
    """A saved Classifier, on the CPU and in evaluation mode."""
    stored = read_model_file(Path(path))
    try:
        return from_file(stored)
    except (KeyError, TypeError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path} does not describe a model that can be built: {cause}") from error


def from_file(stored: ModelFile) -> Classifier:
    with torch.random.fork_rng([]):
        model = Classifier(**{name: stored.settings[name] for name in _SETTINGS})
    model.load_state_dict(stored.weights)
    model.split_used = stored.settings.get("split_used", "kept")
    model.record, model.attachments = stored.record, stored.attachments
    return model.eval()
