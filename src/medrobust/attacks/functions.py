"""The attacks as plain functions: (model, x, y, threat) -> perturbed images.

Each runs the model in evaluation mode and leaves it as it was. With `target`, a class or one for each image, it aims
for that answer and not for any mistake. `outputs` says whether the model returns "logits" or "probabilities".
"""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from medrobust.attacks import goals
from medrobust.attacks.auto_pgd import AutoPGD
from medrobust.attacks.borrowed import UNIVERSAL_STEPS, fit_universal
from medrobust.attacks.descent import Descent
from medrobust.attacks.judging import Victim, run_in_batches
from medrobust.attacks.minimal import JSMA, CarliniWagner, Minimiser, MinimumNorm
from medrobust.attacks.random_search import Square
from medrobust.attacks.searching import Search
from medrobust.engine import Exact, Freezer, Screened
from medrobust.engine.tracing import signature
from medrobust.errors import InputError, require_positive
from medrobust.memory import Backoff, fitting
from medrobust.models.checks import require_images, require_labels
from medrobust.models.outputs import Scored, read_decisions
from medrobust.threat import Threat

Target = Tensor | int | None

_freezers: WeakKeyDictionary[nn.Module, Freezer] = WeakKeyDictionary()
_bare_widths: WeakKeyDictionary[nn.Module, dict[Hashable, int]] = WeakKeyDictionary()


def fgsm(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """One steepest step of length ε."""
    return _perturb(Descent(steps=1), model, x, y, threat, target, outputs, fast, stop_early=False)


def bim(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    steps: int = 10,
    *,
    stride: float | None = None,
    stop_early: bool = False,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """PGD with no random start."""
    return _perturb(Descent(steps, stride), model, x, y, threat, target, outputs, fast, stop_early=stop_early)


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
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """Projected gradient descent on the margin.

    `stride` is the step length as a share of ε. `stop_early` leaves an image alone once it is misclassified.
    """
    return _perturb(
        Descent(steps, stride, random_start), model, x, y, threat, target, outputs, fast, stop_early=stop_early
    )


def apgd(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    steps: int = 100,
    *,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """Descent that sets its own stride, and then the same towards each of the nine nearest rivals."""
    return _perturb(AutoPGD(steps, is_thorough=True), model, x, y, threat, target, outputs, fast, stop_early=True)


def square(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    queries: int = 5000,
    *,
    target: Target = None,
    outputs: str = "auto",
) -> Tensor:
    """Random search, which needs no gradient."""
    return _perturb(Square(queries, patience=None), model, x, y, threat, target, outputs, False, stop_early=True)


def minimum_norm(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    norm: str = "linf",
    steps: int = 100,
    *,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """The nearest misclassified image that it finds, or else the clean one."""
    return _perturb(MinimumNorm(steps), model, x, y, Threat(0, norm), target, outputs, fast, stop_early=True)


def carlini_wagner(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    steps: int = 100,
    searches: int = 5,
    *,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """The nearest misclassified image in L2 that it finds in `searches` runs of `steps`, or else the clean one."""
    return _perturb(
        CarliniWagner(steps, searches), model, x, y, Threat(0, "l2"), target, outputs, fast, stop_early=True
    )


def jsma(
    model: nn.Module, x: Tensor, y: Tensor, share: float = 0.1, *, target: Target = None, outputs: str = "auto"
) -> Tensor:
    """A misclassified image with few values changed, at most `share` of them, or else the clean one."""
    return _perturb(JSMA(share), model, x, y, Threat(0, "l1"), target, outputs, False, stop_early=True)


def transfer(
    surrogate: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    steps: int = 10,
    *,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """Images made on a surrogate, to be tried on another model."""
    return pgd(surrogate, x, y, threat, steps, target=target, outputs=outputs, fast=fast)


def universal(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    steps: int = UNIVERSAL_STEPS,
    *,
    batch_size: int = 64,
    target: Target = None,
    outputs: str = "auto",
    fast: bool = True,
) -> Tensor:
    """One perturbation, with a batch of one. Score `(others + it).clamp(0, 1)` on other images than `x`."""
    require_positive(number_of_steps=steps, batch_size=batch_size, number_of_images=len(x))
    with _prepared(model, x, y, target, outputs, fast, 2 * steps * batch_size / len(x)) as (victim, x, goal):
        threat.require_fits(x[:1])
        return Backoff()(lambda: fit_universal(victim.fast, x, goal, threat, steps, fitting(batch_size)))


def _perturb(
    attack: Search | Minimiser,
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    target: Target,
    outputs: str,
    fast: bool,
    *,
    stop_early: bool,
) -> Tensor:
    if isinstance(x, Tensor) and not len(x):
        return x.clone()
    with _prepared(model, x, y, target, outputs, fast, attack.passes) as (victim, x, goal):
        threat.require_fits(x)
        if x.is_cuda and fast and isinstance(attack, Descent):
            # No verdict is given here, and a float32 pass takes a GPU as long as three steps.
            victim = victim._replace(exact=Screened(victim.fast, victim.exact))
        run = partial(run_in_batches, attack, victim, x, goal, threat, stop_early=stop_early)
        outcome = Backoff()(lambda: run(fitting(len(x))))
    if stalled := int(outcome.stalled.sum()):
        message = f"The gradient is zero or not finite on {stalled} of {len(x)} images, so they were not attacked."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return outcome.points


def _read(model: nn.Module, x: Tensor, outputs: str) -> Scored:
    """A model that was found to return bare logits is not run again to find that out, until it changes."""
    key = signature(model, x), outputs
    if width := _bare_widths.get(model, {}).get(key):
        return Scored(model, width)
    scored = read_decisions(model, x, outputs)
    if scored.logits is model and not scored.doubtful:
        _bare_widths[model] = {key: scored.width}
    return scored


@contextmanager
def _prepared(
    model: nn.Module, x: Tensor, y: Tensor, target: Target, outputs: str, fast: bool, passes: float
) -> Iterator[tuple[Victim, Tensor, goals.Goal]]:
    require_images(x)
    with torch.inference_mode(False), torch.no_grad():
        x = x.clone(memory_format=torch.contiguous_format)
        classes = require_labels(y, len(x)) if target is None else torch.as_tensor(target).reshape(-1)
        classes = require_labels(classes.expand(len(x)) if len(classes) == 1 else classes, len(x))
        scored = _read(model, x, outputs)
        if int(classes.max()) >= scored.classes:
            raise InputError(f"The model scores {scored.classes} classes, but there is a class {int(classes.max())}.")
        freezer = _freezers.setdefault(model, Freezer()) if fast else Freezer(fast=False)
        goal = (goals.mistake if target is None else goals.answer)(classes.to(x.device, copy=True))
        with freezer.freeze(scored.logits, x, passes) as frozen:
            yield Victim(Exact(scored.judge), frozen, Exact(scored.logits)), x, goal
