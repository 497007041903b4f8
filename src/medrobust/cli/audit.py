from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import medrobust as mr
from medrobust.cli import inputs, model_options, options
from medrobust.cli.output import conclude

_PASSED_ON = (
    *("norm", "attacks", "quick", "steps", "budget", "smooth", "smooth_samples", "outputs", "output_index", "classes"),
    *("sensitivity", "by", "export", "batch_size", "seed", "device", "fast", "iterations", "replace", "out"),
)


@options.with_groups(options.DATA)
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
    weights: model_options.Weights = None,
    transform_input: model_options.TransformInput = None,
    normalise: options.Normalise = None,
    bgr: Annotated[bool, Option("--bgr", help="The model takes blue first.")] = False,
    outputs: Annotated[str, Option(metavar="auto|logits|probabilities", help="What the model returns.")] = "auto",
    output_index: Annotated[
        int | None, Option(metavar="N", help="The output to audit, of a multi-label model.")
    ] = None,
    classes: options.Classes = None,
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
    iterations: options.Iterations = None,
    replace: options.Replace = False,
    smooth: Annotated[
        float | None, Option(metavar="SIGMA", help="Also certify the smoothed classifier, with noise of this size.")
    ] = None,
    smooth_samples: Annotated[int, Option(metavar="N", help="Noisy copies of each image.")] = 1000,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    fast: options.Fast = True,
    **shared: Any,
) -> None:
    """Attack a model on images that it has not learned from, prove what can be proved, and write a report.

    The same command resumes an interrupted run.
    """
    given = inputs.all_options(locals())
    size = inputs.size_for_state_dict(given)
    names = _names(models)
    opened = inputs.models_from([*models, surrogate] if surrogate else models, given, size)
    loaded = dict(zip(names, opened, strict=False))
    own = inputs.unwrapped(next(iter(loaded.values())))
    if shared["size"] not in (None, own.size):
        raise mr.InputError(f"{models[0]} takes images of {own.size} px, so --size cannot be {size}.")
    dataset = inputs.dataset_for(given, own, positive=None)
    result = mr.audit(
        loaded,
        dataset,
        eps,
        positive=shared["positive"],
        require=require or (),
        threshold=threshold or None,
        surrogate=opened[-1] if surrogate else None,
        progress=True,
        **{name: given[name] for name in _PASSED_ON},
    )
    conclude(result, out)


def _names(paths: list[Path]) -> list[str]:
    """The shortest of the file's, the folder's and the whole name that tells the models apart."""
    for names in ([p.stem for p in paths], [p.resolve().parent.name for p in paths], [str(p) for p in paths]):
        if len(set(names)) == len(paths):
            return names
    raise mr.InputError("The same model is given twice.")
