"""A user's model made ready for an audit: on the device, with its output understood and its threshold set."""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from medrobust.auditing.inputs.eval_set import EvalSet
from medrobust.data.digests import digest
from medrobust.engine import Exact
from medrobust.errors import InputError
from medrobust.models.classifier import Classifier
from medrobust.models.grey import GreyInput
from medrobust.models.importing.onnx_model import OnnxModel
from medrobust.models.importing.state_dicts import Loaded
from medrobust.models.margin import class_scores, log_odds
from medrobust.models.modes import preserved
from medrobust.models.outputs import OutputAdapter, read_outputs
from medrobust.models.preprocessing import Preprocessed
from medrobust.models.storage.fingerprint import UnknownModelError, fingerprint
from medrobust.models.storage.identity import model_digest
from medrobust.oom import Backoff, scaled_batch_size

# On the CPU, a larger batch would have activations that glibc maps, and the system clears, anew for every layer.
_BATCH_PIXELS = {"cpu": 8 * 224**2, "cuda": 128 * 224**2}


@dataclass(frozen=True)
class AuditedModel:
    scored: OutputAdapter
    cases: EvalSet
    like: Tensor
    """A batch of images, of the model's device and type."""
    threshold: float | None = None
    """On the positive class's probability. None means that the highest score decides."""
    is_grey: bool = False
    """Whether the images are grey and have one channel here, though the model takes three."""
    each_class: EvalSet | None = None
    """The cases before a threshold set one class against the rest."""

    @classmethod
    def of(
        cls, model: nn.Module, cases: EvalSet, device: torch.device, outputs: str = "auto", label: int | None = None
    ) -> "AuditedModel":
        """`label` picks one output of a multi-label model."""
        grey = cases.in_grey()
        subject = cls._read(model, grey or cases, device, outputs, label, was_in_colour=grey is not None)
        return replace(subject, cases=subject.cases.named(subject.scored.classes))

    def surrogate(self, model: nn.Module, outputs: str = "auto") -> "AuditedModel":
        """Another model, to be attacked on the same images and for the same decision."""
        other = self._read(model, self.cases, self.like.device, outputs, self.scored.label, was_in_colour=self.is_grey)
        is_grouped = self.each_class is not None and other.scored.classes > 2
        cases = self.each_class if self.each_class and is_grouped else self.cases
        own = model.classes if isinstance(model, Classifier) else ()
        if own != cases.classes and sorted(own) == sorted(cases.classes or ()):
            raise InputError(
                f"The surrogate has the classes in another order ({', '.join(own)}), so its attacks would aim at the "
                "wrong ones. Give a --surrogate with the order of the model."
            )
        other = replace(other, cases=cases.named(other.scored.classes))
        return other._at_odds(self.scored.shift) if is_grouped else other

    @classmethod
    def _read(
        cls,
        model: nn.Module,
        cases: EvalSet,
        device: torch.device,
        outputs: str,
        label: int | None,
        *,
        was_in_colour: bool,
    ) -> "AuditedModel":
        first, channels = cases.images(slice(1), device), _stated_channels(model)
        is_grey = first.dim() == 4 and first.shape[1] == 1 and (channels == 3 if channels else was_in_colour)
        if is_grey and not isinstance(model, Classifier):
            model = GreyInput(model)
        if any(tensor.device != device for tensor in [*model.parameters(), *model.buffers()]):
            model = copy.deepcopy(model).to(device)
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        if dtype not in (torch.float32, torch.float64):
            raise InputError(f"The model is in {dtype}, which rounds a small perturbation away. Audit model.float().")
        with torch.inference_mode(False), preserved(model):
            like = (
                cases.images(np.linspace(0, len(cases) - 1, min(16, len(cases)), dtype=int), device).to(dtype).clone()
            )
            try:
                scored = read_outputs(model, like, outputs, strict=True)
            except RuntimeError as error:
                raise InputError(f"The model fails on images of shape {tuple(like.shape[1:])}: {error}") from error
        if label is not None:
            if not 0 <= label < scored.width:
                raise InputError(f"The model has {scored.width} outputs, counted from 0, so none is number {label}.")
            if scored.squash == "softmax":
                raise InputError(
                    "The model's outputs sum to one, so it is not multi-label. Use --positive and --threshold."
                )
            scored = replace(scored, label=label)
        own = model.threshold if isinstance(model, Classifier) and model.threshold != 0.5 else None
        return cls(scored, cases, like[:2], own, is_grey)

    @property
    def model(self) -> nn.Module:
        """As the user gave it."""
        return self.scored.model.model if isinstance(self.scored.model, GreyInput) else self.scored.model

    @property
    def is_ours(self) -> bool:
        return isinstance(self.scored.model, Classifier)

    @property
    def states_preprocessing(self) -> bool:
        return any(isinstance(module, Classifier | Preprocessed) for module in self.scored.model.modules())

    @property
    def batch_size(self) -> int:
        return int(np.clip(_BATCH_PIXELS[self.like.device.type] // self.like[0, 0].numel(), 1, 256))

    @property
    def identity(self) -> tuple[object, ...]:
        """The weights, the images and how the output is read. `fingerprint` adds the model's code."""
        scored, cases = self.scored, self.cases
        images = cases.digest, digest(cases.rows.unit.to_numpy(str).tobytes()), self.like.shape[1:], self.like.dtype
        reading = scored.squash, scored.label, scored.shift, self.threshold, cases.classes, cases.positive
        return model_digest(scored.model), *images, *reading

    @cached_property
    def fingerprint(self) -> str | UnknownModelError:
        """Or why the model cannot be told from another."""
        try:
            return fingerprint(self.scored.model)
        except UnknownModelError as error:
            return error

    def scores(self, cases: EvalSet, batch_size: int | None = None) -> Tensor:
        exact, size = Exact(self.scored.judge), scaled_batch_size(batch_size or self.batch_size)
        batches = (cases.batch(slice(start, start + size), self.like)[0] for start in range(0, len(cases), size))
        return torch.cat([class_scores(exact(x)).cpu() for x in batches])

    def at_threshold(self, threshold: float) -> "AuditedModel":
        if not 0 < threshold < 1:
            raise InputError(f"A threshold is a probability, between 0 and 1, not {threshold}.")
        return self._at_odds(math.log(threshold / (1 - threshold)))

    def at_sensitivity(self, target: float, validation: EvalSet) -> "AuditedModel":
        """At the strictest threshold that finds this share of the validation images with the disease."""
        if not 0 < target <= 1:
            raise InputError(f"A target sensitivity is a share, above 0 and at most 1, not {target}.")
        even, positive = self._at_odds(0), self._positive()
        with preserved(self.scored.model):
            scores = Backoff()(lambda: even.scores(validation))
        odds = log_odds(scores, torch.full((len(scores),), even._positive())).double().numpy()
        if not len(ill := np.sort(odds[validation.labels == positive])[::-1]) or not np.isfinite(odds).all():
            raise InputError(
                f"No threshold can be fitted: it needs finite scores on validation images of {self.cases.positive}."
            )
        last = ill[math.ceil(target * len(ill) - 1e-9) - 1]
        # Just under that image's score, since a tie is wrong.
        return self._at_odds(float(last - 1e-4 * max(1, abs(last))))

    def _at_odds(self, odds: float) -> "AuditedModel":
        if self.scored.squash == "sigmoid" and self.scored.width > 1 and self.scored.label is None:
            raise InputError(
                "Each output is a probability of its own. Say which has the threshold with --output-index."
            )
        probability = float(torch.tensor(odds, dtype=torch.float64).sigmoid())
        subject = replace(self, scored=self.scored.deciding_at(self._positive(), odds), threshold=probability)
        if self.scored.classes == 2:
            return subject
        return replace(subject, cases=self.cases.against_the_rest(), each_class=self.cases)

    def _positive(self) -> int:
        if self.cases.positive_number is None:
            raise InputError("A threshold applies to the positive class. Name it with --positive.")
        return self.cases.positive_number


def _stated_channels(model: nn.Module) -> int | None:
    if isinstance(model, Preprocessed):
        return 3 if max(len(model.mean), len(model.std)) == 3 else _stated_channels(model.model)
    with suppress(InputError):  # an ONNX file need not take images
        if isinstance(model, Classifier | Loaded | OnnxModel):
            return model.channels
    return None
