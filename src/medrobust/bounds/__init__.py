"""Bounds: each holds for every perturbation, and so can prove that a model is robust."""

from medrobust.bounds.certifiers import Certifier, register_certifier
from medrobust.bounds.certify import margin
from medrobust.bounds.graph import UnboundableError
from medrobust.bounds.smoothing import Smoothed, smooth

__all__ = ["Certifier", "Smoothed", "UnboundableError", "margin", "register_certifier", "smooth"]
