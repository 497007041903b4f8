"""Checking that a model is one fixed function of each image, and finding a view of it that has gradients."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from medrobust.attacks.bpda import BPDA
from medrobust.attacks.criteria import untargeted
from medrobust.attacks.eot import EOT
from medrobust.attacks.state import is_usable
from medrobust.engine import Exact, Frozen
from medrobust.models.margin import class_scores
from medrobust.threats import Threat

_DRAWS = 8
_NEARBY = Threat(4 / 255)  # not the audit's own ball, or the view would depend on its largest ε
RANDOM = (
    "The model is random: it scores the same image differently each time. The attacks averaged its gradients, but an "
    "image that survives one draw may fall at the next. Turn the randomness off, such as dropout that stays on."
)
STATEFUL = "The model's answer depends on the images that it saw before, so no verdict on one image holds."
BATCHED = (
    "The model's answer depends on the other images in the batch, as with batch norm that stays in training mode. "
    "No verdict on one image holds."
)


class View(NamedTuple):
    net: Frozen | None
    """To follow gradients on, if the model's own will not do."""
    reason: str = ""


def irregularity(model: nn.Module, x: Tensor) -> str:
    """RANDOM, STATEFUL, BATCHED or ""."""
    exact = Exact(model)
    exact(x)  # a first call may set things up
    before = [tensor.clone() for tensor in model.buffers()]
    first = exact(x)
    if any(differ(first, exact(x)) for _ in range(3)):
        has_changed = any(differ(a.double(), b.double()) for a, b in zip(before, model.buffers(), strict=False))
        return STATEFUL if has_changed else RANDOM
    company = torch.cat([x[:1], 0.2 * torch.rand_like(x), x[:1].clamp(min=0.9)])
    return BATCHED if differ(first[:1], exact(company)[:1], scale=first) else ""


def differ(a: Tensor, b: Tensor, scale: Tensor | None = None) -> bool:
    """By more than the rounding that comes of summing in another order."""
    size = (a if scale is None else scale).nan_to_num(0, 0, 0).abs().max() if a.numel() else 0
    return not torch.allclose(a, b, rtol=1e-3, atol=1e-3 * float(size) + 1e-6, equal_nan=True)


def choose_view(logits: nn.Module, x: Tensor, *, is_random: bool) -> View:
    unmasked, point = BPDA(logits), _NEARBY.sample(x)
    goal = untargeted(class_scores(Exact(logits)(x)).argmax(1))
    helped = is_usable(goal.gradient(unmasked, point)[1]) & is_usable(goal.gradient(unmasked, x)[1])
    try:
        plain = is_usable(goal.gradient(Exact(logits), point)[1]) & is_usable(goal.gradient(Exact(logits), x)[1])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return View(
            unmasked, "The model cannot be differentiated as it stands, so the attacks bridged what they could."
        )
    reason = ""
    if unmasked.masks:
        reason = f"The model hides its gradient by {' and '.join(sorted(unmasked.masks))}, so the attacks bridged that."
    elif (helped & ~plain).any():
        reason = "The model's gradient is zero or not finite in places, so the attacks followed a repaired one."
    if is_random:
        return View(EOT(unmasked if reason else Exact(logits), _DRAWS), reason)
    return View(unmasked if reason else None, reason)
