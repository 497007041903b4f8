"""Train medical image classifiers that resist adversarial perturbation, attack them, and report it.

Names are imported on first use, so that `medrobust --help` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from medrobust.errors import InputError
from medrobust.version import __version__

if TYPE_CHECKING:
    from medrobust import attacks, bounds, objectives
    from medrobust.api import (
        Result,
        audit,
        check,
        demo,
        harden,
        load_dataset,
        load_model,
        predict,
        study,
        train,
        verify,
    )
    from medrobust.data.dataset import Dataset
    from medrobust.data.decode import read_image
    from medrobust.models.classifier import Classifier
    from medrobust.models.preprocessing import Preprocessed
    from medrobust.threat import Threat

__all__ = [
    "Classifier",
    "Dataset",
    "InputError",
    "Preprocessed",
    "Result",
    "Threat",
    "__version__",
    "attacks",
    "audit",
    "bounds",
    "check",
    "demo",
    "harden",
    "load_dataset",
    "load_model",
    "objectives",
    "predict",
    "read_image",
    "study",
    "train",
    "verify",
]

_SUBPACKAGES = ("attacks", "bounds", "objectives")
_HOMES = {
    "Classifier": "models.classifier",
    "Dataset": "data.dataset",
    "Preprocessed": "models.preprocessing",
    "read_image": "data.decode",
    "Threat": "threat",
}


def __getattr__(name: str) -> object:
    if name in _SUBPACKAGES:
        return import_module(f"medrobust.{name}")
    if name in __all__:
        return getattr(import_module(f"medrobust.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'medrobust' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
