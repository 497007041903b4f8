"""Training methods. Each is an nn.Module, `(model, x, y) -> loss`, that works in anyone's loop."""

from medrobust.objectives.adversarial import FGSM, PGD
from medrobust.objectives.arub import ARUB
from medrobust.objectives.base import Objective
from medrobust.objectives.nominal import Nominal

OBJECTIVES: dict[str, type[Objective]] = {
    "nominal": Nominal,
    "fgsm": FGSM,
    "pgd": PGD,
    "arub": ARUB,
}

__all__ = ["ARUB", "FGSM", "OBJECTIVES", "PGD", "Nominal", "Objective"]
