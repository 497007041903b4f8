"""From whatever a model returns to class scores, of which the highest is its decision."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medrobust.devices import full_precision, seeded
from medrobust.errors import InputError, require_choice
from medrobust.models.classifier import Classifier
from medrobust.models.margin import class_scores, log_odds
from medrobust.models.modes import evaluating
from medrobust.models.operators import operator_name

KINDS = ("auto", "logits", "probabilities")
_SQUASHES = {"softmax", "log_softmax", "sigmoid", "expit"}


@dataclass(frozen=True)
class Scored:
    """A model, with how to read its output."""

    model: nn.Module
    width: int
    """How many numbers it returns for an image."""
    squash: str | None = None
    """How they follow from logits: by "softmax", or each by a "sigmoid". None if they are logits."""
    cut: int | None = None
    """The model's last softmax or sigmoid, counted from 1, if the output is known to be no more than that."""
    is_plain: bool = True
    """Whether the output is a bare tensor, with a row for each image even if there is only one."""
    label: int | None = None
    """For a multi-label model, the one output to go by."""
    positive: int | None = None
    """The class whose odds against the rest decide, with `shift` as their threshold."""
    shift: float = 0.0

    @property
    def classes(self) -> int:
        return 2 if self.label is not None or self.positive is not None else max(2, self.width)

    @cached_property
    def judge(self) -> nn.Module:
        """Scores from the model's own output, rounding and all."""
        is_bare = self.is_plain and (self.squash, self.label, self.positive) == (None, None, None)
        return self.model if is_bare else _Scores(self, None)

    @cached_property
    def logits(self) -> nn.Module:
        """The same decisions, from before any softmax or sigmoid, where nothing has saturated."""
        return self.judge if self.cut is None else _Scores(self, self.cut)

    def deciding_at(self, positive: int, odds: float) -> "Scored":
        """At a threshold on the log odds of one class. More than two classes become that one, last, and the rest."""
        own = self.model.threshold if isinstance(self.model, Classifier) else 0.5  # already in its scores
        return replace(self, positive=positive, shift=odds - math.log(own / (1 - own)))


class _Scores(nn.Module):
    def __init__(self, scored: Scored, cut: int | None) -> None:
        super().__init__()
        self.model, self._scored, self._cut = scored.model, scored, cut
        self.attachments = getattr(scored.model, "attachments", {}) if scored.width == scored.classes else {}

    def forward(self, x: Tensor) -> Tensor:
        scored = self._scored
        if self._cut is None:
            logits = _unsquashed(_numbers(self.model(x), x.shape[0]), scored.squash)
        else:
            logits = _before_squash(self.model, x, self._cut)
        scores = class_scores(logits if scored.label is None else logits[:, scored.label])
        if scored.positive is None:
            return scores
        if scores.shape[1] == 2:
            return scores - scores.new_tensor([scored.shift * (k == scored.positive) for k in (0, 1)])
        return class_scores(log_odds(scores, torch.full((len(x),), scored.positive, device=x.device)) - scored.shift)


def read_outputs(model: nn.Module, x: Tensor, kind: str = "auto", *, strict: bool = False) -> Scored:
    """Works out whether the model returns logits or probabilities. `strict` refuses an output that could be either."""
    require_choice("kind of output", kind, KINDS)
    with evaluating(model), full_precision(x.device), torch.no_grad(), seeded(0, x.device):
        with _AtSquash() as counter:
            returned = model(x.clone())
        output = _numbers(returned, len(x))
        if len(output) != len(x):
            raise InputError(f"The model returns {len(output)} rows for {len(x)} images.")
        is_plain = isinstance(returned, Tensor) and returned.dim() <= 2 and model(x[:1].clone()).shape[:1] == (1,)
        scored = Scored(model, output.shape[1], is_plain=is_plain)
        for squash in (None, "softmax", "sigmoid") if counter.calls else ():
            if kind != ("logits" if squash else "probabilities") and _ends_in(model, x, counter.calls, squash):
                return replace(scored, squash=squash, cut=counter.calls)
        in_range = bool(((output >= 0) & (output <= 1)).all())
        sums_to_one = scored.width > 1 and in_range and bool(((output.sum(1) - 1).abs() < 1e-4).all())
        if kind == "probabilities" and not in_range:
            raise InputError(f"The model returns values from {output.min():g} to {output.max():g}: not probabilities.")
        if kind == "probabilities" or (kind == "auto" and sums_to_one):
            return replace(scored, squash="softmax" if sums_to_one else "sigmoid")
        if strict and kind == "auto" and scored.width == 1 and in_range:
            raise InputError(
                "The model's one output always lies in [0, 1], so it may be a probability or a logit. "
                "Say which with --outputs probabilities or --outputs logits."
            )
    return scored


def _numbers(output: Any, count: int) -> Tensor:
    """(N, width), from a tensor, or the `logits` or first item of whatever holds one."""
    if isinstance(output, Mapping):
        output = output.get("logits", next(iter(output.values())) if len(output) == 1 else output)
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if isinstance(output, Tensor) and output.dim() <= 1 and count == 1:
        output = output.reshape(1, -1)  # `squeeze()` took the batch away
    if not isinstance(output, Tensor) or not output.dim() or sum(side > 1 for side in output.shape[1:]) > 1:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"The model must return scores of shape (N, classes) or (N,), not {found}.")
    if not output.is_floating_point():
        raise InputError(f"The model must return scores, not decisions of type {output.dtype}.")
    return output.reshape(output.shape[0], -1)


def _unsquashed(output: Tensor, squash: str | None) -> Tensor:
    if squash is None:
        return output
    tiny = torch.finfo(output.dtype).tiny
    return (output + tiny).log() - (0 if squash == "softmax" else (1 - output + tiny).log())


def _ends_in(model: nn.Module, x: Tensor, cut: int, squash: str | None) -> bool:
    """Whether the output is just that function of what enters the squash. Made-up logits there cannot saturate."""
    for scale in (0.1, 1.0, 3.0):
        with _AtSquash(cut, scale) as mode:
            output = _numbers(model(x.clone()), len(x))
        if mode.logits is None or mode.logits.numel() % len(x):
            return False
        found, made_up = _unsquashed(output, squash), mode.logits.reshape(len(x), -1)
        if squash != "sigmoid" or found.shape[1] == 1:  # only differences count
            found, made_up = (class_scores(logits).diff(dim=1) for logits in (found, made_up))
        if found.shape != made_up.shape or not torch.allclose(found.tanh(), made_up.tanh(), atol=1e-3):
            return False
    return True


class _Reached(Exception):
    def __init__(self, logits: Tensor) -> None:
        self.logits = logits


def _before_squash(model: nn.Module, x: Tensor, cut: int) -> Tensor:
    try:
        with _AtSquash(cut):
            model(x)
    except _Reached as reached:
        return reached.logits.reshape(x.shape[0], -1)
    raise InputError("The model does not run the same layers on every image.")


class _AtSquash(TorchFunctionMode):
    """Counts softmaxes and sigmoids. At number `cut` it stops the model or, with `scale`, feeds in random logits."""

    def __init__(self, cut: int | None = None, scale: float | None = None) -> None:
        super().__init__()
        self._cut, self._scale, self.calls = cut, scale, 0
        self.logits: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and operator_name(func).removeprefix("special_") in _SQUASHES:
            self.calls += 1
            if self.calls == self._cut:
                if self._scale is None:
                    raise _Reached(args[0])
                self.logits = self._scale * torch.randn_like(args[0])
                args = (self.logits.clone(), *args[1:])
        return func(*args, **(kwargs or {}))
