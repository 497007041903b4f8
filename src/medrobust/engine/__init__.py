"""Makes any nn.Module fast. It knows no method, and changes no result beyond rounding."""

from medrobust.engine.frozen import Exact, Frozen, InferenceOptimiser, Score, Screened
from medrobust.engine.loss import FastLoss, Traits
from medrobust.engine.rewrites import Network
from medrobust.engine.second_order import twice_differentiable

__all__ = [
    "Exact",
    "FastLoss",
    "Frozen",
    "InferenceOptimiser",
    "Network",
    "Score",
    "Screened",
    "Traits",
    "twice_differentiable",
]
