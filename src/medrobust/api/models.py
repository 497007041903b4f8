"""Opening and using a saved model."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from torch import nn

from medrobust.data.digests import digest
from medrobust.data.images.formats import read_bytes
from medrobust.errors import InputError
from medrobust.models.classifier import Classifier, load_classifier
from medrobust.models.importing.onnx_model import OnnxModel
from medrobust.models.importing.state_dicts import load_weights
from medrobust.models.prediction import predict_files
from medrobust.runs.call import OPENED


def load_model(
    path: str | Path,
    *,
    arch: str | None = None,
    size: int = 224,
    weights: str | None = None,
    transform_input: bool | None = None,
) -> nn.Module:
    """A model on the CPU, in evaluation mode.

    Args:
        path: A .safetensors file that medrobust saved, a .onnx file, or a state dict.
        arch: A state dict's network: a timm or torchvision name, which may start with "timm:" or "torchvision:".
        size: The side of a state dict's images, in pixels.
        weights: Which set to take from a checkpoint that holds several, such as "state_dict_ema".
        transform_input: That setting of torchvision's GoogLeNet and Inception v3, which a state dict does not hold.
    """
    path = Path(path)
    if arch is not None:
        model: nn.Module = load_weights(path, arch, size, weights, transform_input)
    elif weights is not None or transform_input is not None:
        raise InputError(
            f"--weights and --transform-input are for a state dict. Leave them out for {path}, or give --arch."
        )
    else:
        model = _read(path)
    opened = {
        "path": path.absolute(),
        "arch": arch,
        "size": size,
        "weights": weights,
        "transform_input": transform_input,
    }
    if isinstance(model, OnnxModel):
        opened["file_digest"] = digest(read_bytes(path))  # two graphs can have the same weights
    OPENED[model] = opened
    return model


def _read(path: Path) -> nn.Module:
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin") and path.is_file():
        raise InputError(f"{path} is read as a state dict, which needs its network's name. Give it with --arch.")
    return OnnxModel(path).eval() if path.suffix.lower() == ".onnx" else load_classifier(path)


def predict(model: nn.Module, images: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """A row for each image file: `image`, `prediction`, and `p(CLASS)` for each class."""
    if not isinstance(model, Classifier):
        raise InputError("Only a model that medrobust saved says how to prepare an image and name its class.")
    return predict_files(model, [Path(path) for path in ([images] if isinstance(images, str | Path) else images)])
