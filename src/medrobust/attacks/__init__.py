"""Attacks: each finds a perturbation, and so can only ever show that a model is not robust."""

from collections.abc import Callable

from medrobust.attacks.auto_pgd import AutoPGD
from medrobust.attacks.descent import Descent
from medrobust.attacks.functions import (
    apgd,
    bim,
    carlini_wagner,
    fgsm,
    jsma,
    minimum_norm,
    pgd,
    square,
    transfer,
    universal,
)
from medrobust.attacks.minimal import JSMA, CarliniWagner, Minimiser, MinimumNorm
from medrobust.attacks.random_search import Square
from medrobust.attacks.searching import Search

# Each takes the audit's number of PGD steps.
ATTACKS: dict[str, Callable[[int], Search | Minimiser]] = {
    "fgsm": lambda steps: Descent(steps=1),
    "bim": lambda steps: Descent(steps),
    "pgd": lambda steps: Descent(steps, random_start=True),
    "minimum-norm": lambda steps: MinimumNorm(),
    "apgd": lambda steps: AutoPGD(),
    "square": lambda steps: Square(),
    "cw": lambda steps: CarliniWagner(),
    "jsma": lambda steps: JSMA(),
}

__all__ = [
    "ATTACKS",
    "Descent",
    "apgd",
    "bim",
    "carlini_wagner",
    "fgsm",
    "jsma",
    "minimum_norm",
    "pgd",
    "square",
    "transfer",
    "universal",
]
