"""Bounds: each holds for every perturbation, and so can prove that a model is robust."""

from medrobust.bounds.certify import margin
from medrobust.bounds.graph.trace import UnboundableError
from medrobust.bounds.smoothing import Smoothed, smooth

__all__ = ["Smoothed", "UnboundableError", "margin", "smooth"]
