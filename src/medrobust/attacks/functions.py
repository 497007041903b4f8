"""The attacks as plain functions: (model, x, y, threat) -> perturbed images."""

import warnings
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from medrobust.attacks.descent import Descent
from medrobust.attacks.judging import run_attack
from medrobust.engine import Exact, Freezer
from medrobust.models.checks import require_images, require_labels
from medrobust.threat import Threat

_freezers: WeakKeyDictionary[nn.Module, Freezer] = WeakKeyDictionary()


def fgsm(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, *, fast: bool = True) -> Tensor:
    """One steepest step of length ε."""
    return _perturb(Descent(steps=1), model, x, y, threat, fast, stop_early=False)


def bim(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    steps: int = 10,
    *,
    stride: float | None = None,
    stop_early: bool = False,
    fast: bool = True,
) -> Tensor:
    """PGD with no random start."""
    return _perturb(Descent(steps, stride), model, x, y, threat, fast, stop_early=stop_early)


def pgd(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    steps: int = 10,
    *,
    stride: float | None = None,
    random_start: bool = True,
    stop_early: bool = False,
    fast: bool = True,
) -> Tensor:
    """Projected gradient descent on the margin. The model is run in evaluation mode and left as it was.

    `stride` is the step length as a share of ε. `stop_early` leaves an image alone once it is misclassified.
    """
    return _perturb(Descent(steps, stride, random_start), model, x, y, threat, fast, stop_early=stop_early)


@torch.inference_mode(False)
@torch.no_grad()
def _perturb(
    attack: Descent, model: nn.Module, x: Tensor, y: Tensor, threat: Threat, fast: bool, *, stop_early: bool
) -> Tensor:
    require_images(x)
    x, y = x.clone(memory_format=torch.contiguous_format), require_labels(y, len(x)).to(x.device, copy=True)
    if not len(x):
        return x
    freezer = _freezers.setdefault(model, Freezer()) if fast else Freezer(fast=False)
    with freezer.freeze(model, x, attack.passes) as frozen:
        outcome = run_attack(attack, Exact(model), frozen, x, y, threat, stop_early=stop_early)
    if stalled := int(outcome.stalled.sum()):
        message = f"The gradient is zero or not finite on {stalled} of {len(x)} images, so they were not attacked."
        warnings.warn(message, RuntimeWarning, stacklevel=5)
    return outcome.points
