from pathlib import Path
from typing import Annotated, Any

from typer import Option

import medrobust as mr
from medrobust.cli import inputs, options
from medrobust.cli.output import conclude

_METHODS = (
    "nominal, fgsm, fast, pgd, arub, trades, mart, mpadvt or distill. "
    "For proofs: ibp, mtl-ibp, pvt, pvt-direct, wong-kolter, rub or smooth. "
    "On a trained model: verifier or rub-head. M:NORM names a ball, as in arub:l1."
)


@inputs.with_data_options
def train(
    data: options.Data,
    method: Annotated[str, Option(metavar="M", help=_METHODS)],
    out: options.Out,
    eps: options.TrainingEps = None,
    norm: options.Norm = "linf",
    start: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="A trained model to harden, and compare with.")
    ] = None,
    normalise: options.Normalise = None,
    classes: options.Classes = None,
    quick: options.Quick = False,
    budget: options.Budget = None,
    preset: options.Preset = "default",
    arch: options.Arch = None,
    pretrained: options.Pretrained = True,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    augment: options.Augment = None,
    bound_weight: options.BoundWeight = None,
    temper: options.Temper = None,
    rivals: options.Rivals = None,
    resplit: options.Resplit = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    fast: options.Fast = True,
    **source: Any,
) -> None:
    """Train one model. The same command resumes an interrupted run."""
    given, result = locals(), None
    model = inputs.model_from(start, given, inputs.size_for_state_dict(given)) if start else None
    arguments = inputs.training_arguments(given, inputs.unwrapped(model))
    # A verifier changes no answer, and rub-head's ε is not one of images.
    if model is None or arguments["threat"] is None or method.partition(":")[0] in ("verifier", "rub-head"):
        mr.train(method=method, start=model, classes=classes, **arguments)
    else:
        result = mr.harden(model, method=method, classes=classes, quick=quick, budget=budget, **arguments)[1]
    print(f"Model: {out / 'model.safetensors'}")
    if method == "smooth":
        print(f"Certify it with: medrobust audit ... --smooth {arguments['threat'].eps:g}")
    if result:
        conclude(result, out)
