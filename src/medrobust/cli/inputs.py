"""From a command's options, `given` by name, to the data, models and arguments that the API takes."""

from collections.abc import Iterable
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import medrobust as mr
from medrobust.cli import options

if TYPE_CHECKING:
    from torch import nn


def load_dataset(data: Path, given: dict[str, Any], model: Any = None, **overrides: Any) -> "mr.Dataset":
    """With a model, the images are decoded at its size, channels and window, unless the user chose others."""
    source = {name: given[name] for name in options.DATA | options.LABEL_TABLE} | overrides
    for name in ("size", "channels", "window"):
        if source.get(name) is None:
            source[name] = getattr(model, name, None)
    return mr.load_dataset(data, preset=given.get("preset", "default"), progress=True, **source)


def training_arguments(data: Path, given: dict[str, Any], start: Any = None) -> dict[str, Any]:
    """`data`, `threat` and the keywords that `train` and `study` share."""
    from medrobust.training.recipe import THESIS_EPS, THESIS_SIZE

    thesis = given["preset"] == "thesis"
    eps = THESIS_EPS if given["eps"] is None and thesis else given["eps"]
    threat = None if eps is None else mr.Threat(eps, given["norm"])
    size = {"size": THESIS_SIZE} if thesis and given["size"] is None and start is None else {}
    arguments = {"data": load_dataset(data, given, start, **size), "threat": threat, "progress": True}
    return arguments | {name: given[name] for name in ("out", *options.TRAINING, *options.COMPUTING)}


def refuse_unused(given: dict[str, Any], names: Iterable[str], purpose: str) -> None:
    """Refuse any of these options that was given."""
    for name in names:
        value = given.get(name)
        is_off = value is False and name != "transform_input"
        if value is not None and value != [] and not is_off:
            raise mr.InputError(f"--{name.replace('_', '-')} would be ignored: it is for {purpose}. Leave it out.")


def load_models(paths: list[Path], data: Path, given: dict[str, Any]) -> list["nn.Module"]:
    """The options about weights and preprocessing apply to the models that do not hold their own."""
    from medrobust.models.storage.file import is_model_file

    size = given["size"]
    if size is None and given["arch"] and data.suffix == ".npz":  # a state dict does not say what size it takes
        size = load_dataset(data, given, positive=None, warn=False).size
    foreign = [path for path in paths if not is_model_file(path)]
    count = sum(path.suffix.lower() != ".onnx" for path in foreign)
    if not foreign:
        refuse_unused(given, ("normalise", "bgr"), "a model that medrobust did not save")
    if not count:
        refuse_unused(given, ("weights", "transform_input"), "a state dict")
    chosen = given["weights"] or [None]
    if len(chosen) not in (1, count):
        raise mr.InputError(f"Give --weights once, or once for each of the {count} state dicts.")
    models, weights = [], cycle(chosen)
    for path in paths:
        if path not in foreign:
            models.append(mr.load_model(path))
        elif path.suffix.lower() == ".onnx":
            models.append(_preprocessed(mr.load_model(path), path, given, is_state_dict=False))
        else:
            own = unwrapped(models[0]).size if models else 224
            answers = {"weights": next(weights), "transform_input": given["transform_input"]}
            model = mr.load_model(path, arch=given["arch"], size=size or own, **answers)
            models.append(_preprocessed(model, path, given, is_state_dict=given["arch"] is not None))
    return models


def _preprocessed(model: "nn.Module", path: Path, given: dict[str, Any], *, is_state_dict: bool) -> "nn.Module":
    if given["normalise"] is not None:
        return mr.Preprocessed(model, given["normalise"], bgr=given.get("bgr", False))
    if is_state_dict or given.get("bgr", False):
        raise mr.InputError(
            f"{path} does not say how its input was normalised, and a wrong guess makes it look robust. "
            "Give --normalise: imagenet, 0-255, MEAN/STD, or none for pixels in [0, 1]."
        )
    return model


def unwrapped(model: "nn.Module | None") -> Any:
    """The part that knows its images' size."""
    return model.model if isinstance(model, mr.Preprocessed) else model
