"""Opening and using a saved model."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from torch import nn

from medrobust.api.arguments import Arguments, pass_arguments
from medrobust.data.digests import digest
from medrobust.data.images.formats import read_bytes
from medrobust.errors import InputError
from medrobust.models.classifier import Classifier, load_classifier
from medrobust.models.importing.onnx_model import OnnxModel
from medrobust.models.importing.state_dicts import load_weights
from medrobust.models.prediction import predict_files
from medrobust.runs.call import OPENED


@pass_arguments
def load_model(
    arguments: Arguments,
    path: str | Path,
    *,
    arch: str | None = None,
    size: int = 224,
    weights: str | None = None,
    transform_input: bool | None = None,
) -> nn.Module:
    """Open a model that medrobust saved, an ONNX file, or a state dict.

    Args:
        path: A .safetensors file that medrobust saved, a .onnx file, or a state dict.
        arch: A state dict's network: a timm or torchvision name, which may start with "timm:" or "torchvision:".
        size: The side of a state dict's images, in pixels.
        weights: Which set to take from a checkpoint that holds several, such as "state_dict_ema".
        transform_input: That setting of torchvision's GoogLeNet and Inception v3, which a state dict does not hold.

    Returns:
        The model, on the CPU, in evaluation mode. It is a Classifier if medrobust saved it. Any other may need its
        normalisation, from `Preprocessed`.

    Raises:
        InputError: If the file cannot be read, does not fit `arch`, or leaves open which weights or network to take.
    """
    path = Path(path)
    if arch is not None:
        model: nn.Module = load_weights(path, arch, size, weights, transform_input)
    elif weights is not None or transform_input is not None:
        raise InputError(
            f"--weights and --transform-input are for a state dict. Leave them out for {path}, or give --arch."
        )
    elif path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin") and path.is_file():
        raise InputError(f"{path} is read as a state dict, which needs its network's name. Give it with --arch.")
    else:
        model = OnnxModel(path).eval() if path.suffix.lower() == ".onnx" else load_classifier(path)
    OPENED[model] = arguments | {"path": path.absolute()}
    if isinstance(model, OnnxModel):
        OPENED[model]["file_digest"] = digest(read_bytes(path))  # two graphs can have the same weights
    return model


def predict(model: nn.Module, images: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """Classify image files, each prepared as the model's training images were.

    Args:
        model: A Classifier, from `train`, `harden` or `load_model`. It runs on the device that it is on.
        images: One or more PNG, JPEG, TIFF, BMP or DICOM files.

    Returns:
        A row for each file: `image`, `prediction`, and the probability `p(CLASS)` of each class.

    Raises:
        InputError: If the model is not a Classifier, or a file cannot be read.
    """
    if not isinstance(model, Classifier):
        raise InputError("Only a model that medrobust saved says how to prepare an image and name its class.")
    return predict_files(model, [Path(path) for path in ([images] if isinstance(images, str | Path) else images)])
