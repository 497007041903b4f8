"""Opening and using a saved model."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from torch import nn

from medrobust.errors import InputError
from medrobust.models.classifier import Classifier, load_classifier
from medrobust.models.onnx_model import OnnxModel
from medrobust.models.prediction import predict_files
from medrobust.models.state_dicts import load_weights
from medrobust.runs.call import OPENED


def load_model(path: str | Path, *, arch: str | None = None, size: int = 224) -> nn.Module:
    """A model on the CPU, in evaluation mode: a .safetensors file that medrobust saved, or a .onnx file.

    With `arch`, a timm or torchvision name, it is a state dict of that network, for images of `size`.
    """
    path = Path(path)
    OPENED[model := _read(path, arch, size)] = {"path": path.absolute(), "arch": arch, "size": size}
    return model


def _read(path: Path, arch: str | None, size: int) -> nn.Module:
    if arch is not None:
        return load_weights(path, arch, size)
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin") and path.is_file():
        raise InputError(f"{path} is read as a state dict, which needs its network's name. Give it with --arch.")
    return OnnxModel(path).eval() if path.suffix.lower() == ".onnx" else load_classifier(path)


def predict(model: nn.Module, images: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """A row for each image file: `image`, `prediction`, and `p(CLASS)` for each class."""
    if not isinstance(model, Classifier):
        raise InputError("Only a model that medrobust saved says how to prepare an image and name its class.")
    return predict_files(model, [Path(path) for path in ([images] if isinstance(images, str | Path) else images)])
