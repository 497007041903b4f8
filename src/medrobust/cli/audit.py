from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import medrobust as mr
from medrobust.cli import inputs, options
from medrobust.cli.output import conclude

if TYPE_CHECKING:
    from torch import nn

_PASSED_ON = (
    *("norm", "attacks", "quick", "steps", "budget", "smooth", "smooth_samples", "outputs", "output_index", "classes"),
    *("sensitivity", "by", "export", "batch_size", "seed", "device", "fast"),
)


@inputs.with_data_options
def audit(
    models: Annotated[
        list[Path],
        Argument(metavar="MODEL...", help="medrobust's .safetensors, .onnx, or a state dict. Several are compared."),
    ],
    data: options.Data,
    out: options.Out,
    eps: Annotated[str, Option(metavar="E,E", help="The perturbations to attack with, as 0.001,1/255.")] = "",
    norm: options.Norm = "linf",
    require: Annotated[
        list[str] | None,
        Option(metavar="TEST", help="Exit 1 unless this holds, as in 'sensitivity@1/255>=0.8'. May be repeated."),
    ] = None,
    arch: Annotated[
        str | None, Option(metavar="NAME", help="A state dict's network: a timm or torchvision name.")
    ] = None,
    normalise: Annotated[
        str | None,
        Option(
            "--normalise",
            "--normalize",
            metavar="HOW",
            help="What the model expects: none, imagenet, 0-255 or MEAN/STD.",
        ),
    ] = None,
    bgr: Annotated[bool, Option("--bgr", help="The model takes blue first.")] = False,
    outputs: Annotated[str, Option(metavar="auto|logits|probabilities", help="What the model returns.")] = "auto",
    output_index: Annotated[
        int | None, Option(metavar="N", help="The output to audit, of a multi-label model.")
    ] = None,
    classes: Annotated[str | None, Option(metavar="C,C", help="In the order of the model's outputs.")] = None,
    threshold: Annotated[
        list[float] | None, Option(metavar="P", help="The positive class's probability, from which it is the answer.")
    ] = None,
    sensitivity: Annotated[
        float | None, Option(metavar="SHARE", help="Fit the threshold to this sensitivity, on validation data.")
    ] = None,
    by: Annotated[str, Option(metavar="COLUMN,COLUMN", help="Report subgroups by these columns of the table.")] = "",
    export: Annotated[bool, Option("--export", help="Save the adversarial images as PNG files.")] = False,
    quick: options.Quick = False,
    attacks: options.Attacks = None,
    surrogate: Annotated[
        Path | None, Option(metavar="MODEL", help="The model that the attack transfer works on.")
    ] = None,
    steps: options.Steps = 10,
    budget: options.Budget = None,
    smooth: Annotated[
        float | None, Option(metavar="SIGMA", help="Also certify the smoothed classifier, with noise of this size.")
    ] = None,
    smooth_samples: Annotated[int, Option(metavar="N", help="Noisy copies of each image.")] = 1000,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    fast: options.Fast = True,
    **source: Any,
) -> None:
    """Attack a model on images that it has not learned from, prove what can be proved, and write a report."""
    given, size = locals(), source["size"]
    if arch and size is None:  # a state dict does not say what size it takes, so the data has to
        size = inputs.dataset_for(given, positive=None, warn=False).size if data.suffix == ".npz" else 224
    loaded = {name: _load(path, given, size) for name, path in zip(_names(models), models, strict=True)}
    first = next(iter(loaded.values()))
    own: Any = first.model if isinstance(first, mr.Preprocessed) else first
    if source["size"] not in (None, own.size):
        raise mr.InputError(f"{models[0]} takes images of {own.size} px, so --size cannot be {size}.")
    dataset = inputs.dataset_for(given, own, positive=None)
    out.mkdir(parents=True, exist_ok=True)  # fail now, not after the attacks
    result = mr.audit(
        loaded,
        dataset,
        eps,
        positive=source["positive"],
        require=require or (),
        threshold=threshold or None,
        surrogate=_load(surrogate, given, own.size) if surrogate else None,
        progress=True,
        **{name: given[name] for name in _PASSED_ON},
    )
    result.save(out)
    conclude(result, out)


def _load(path: Path, given: dict[str, Any], size: int | None) -> "nn.Module":
    """The options about preprocessing apply to the models that do not hold their own."""
    from medrobust.models.file import is_model_file

    if is_model_file(path):
        return mr.load_model(path)
    arch = None if path.suffix.lower() == ".onnx" else given["arch"]
    model = mr.load_model(path, arch=arch, size=size or 224)
    if given["normalise"] is not None:
        return mr.Preprocessed(model, given["normalise"], bgr=given["bgr"])
    if arch or given["bgr"]:
        raise mr.InputError(
            f"{path} does not say how its input was normalised, and a wrong guess makes it look robust. "
            "Give --normalise: imagenet, 0-255, MEAN/STD, or none for pixels in [0, 1]."
        )
    return model


def _names(paths: list[Path]) -> list[str]:
    """The shortest of the file's, the folder's and the whole name that tells the models apart."""
    for names in ([p.stem for p in paths], [p.resolve().parent.name for p in paths], [str(p) for p in paths]):
        if len(set(names)) == len(paths):
            return names
    raise mr.InputError("The same model is given twice.")
