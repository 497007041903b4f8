"""Attacks: each finds a perturbation, and so can only ever show that a model is not robust."""

from collections.abc import Callable

from medrobust.attacks.descent import Descent
from medrobust.attacks.functions import bim, fgsm, pgd

ATTACKS: dict[str, Callable[[int], Descent]] = {
    "fgsm": lambda steps: Descent(steps=1),
    "bim": lambda steps: Descent(steps),
    "pgd": lambda steps: Descent(steps, random_start=True),
}

__all__ = ["ATTACKS", "Descent", "bim", "fgsm", "pgd"]
