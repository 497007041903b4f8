"""Turning shared options into the API's arguments."""

from typing import Any

import medrobust as mr

_DATA_OPTIONS = ("positive", "images", "image_column", "label_column", "group_column")
_RUN_OPTIONS = ("out", "preset", "seed", "resplit", "device", "fast")
_CHOICES = ("arch", "pretrained", "epochs", "batch_size", "learning_rate", "augment", "bound_weight", "temper")


def dataset(given: dict[str, Any], **overrides: Any) -> "mr.Dataset":
    options = {name: given[name] for name in _DATA_OPTIONS} | overrides
    return mr.load_dataset(given["data"], progress=True, **options)


def training_arguments(given: dict[str, Any], size: int | None = None) -> dict[str, Any]:
    """`data`, `threat` and the keywords that `train` and `study` share. `size` saves decoding at another one first."""
    from medrobust.threat import parse_eps
    from medrobust.training.recipe import THESIS_EPS, THESIS_SIZE

    thesis = given["preset"] == "thesis"
    eps = THESIS_EPS if given["eps"] is None and thesis else given["eps"]
    threat = None if eps is None else mr.Threat(parse_eps(eps), given["norm"])
    data = dataset(
        given, size=given["size"] if given["size"] is not None else size or (THESIS_SIZE if thesis else None)
    )
    return {"data": data, "threat": threat, "progress": True} | {name: given[name] for name in _RUN_OPTIONS + _CHOICES}
