from pathlib import Path
from typing import Annotated, Any

from typer import Option

import medrobust as mr
from medrobust.cli import inputs, options

_METHODS = (
    "nominal, fgsm, pgd or arub. For proofs: ibp, mtl-ibp, pvt, pvt-direct, wong-kolter, rub or smooth. "
    "On a trained model: verifier or rub-head. M:NORM names a ball, as in arub:l1."
)


@inputs.with_data_options
def train(
    data: options.Data,
    method: Annotated[str, Option(metavar="M", help=_METHODS)],
    out: options.Out,
    eps: options.TrainingEps = None,
    norm: options.Norm = "linf",
    start: Annotated[Path | None, Option("--from", metavar="MODEL", help="A trained model to build on.")] = None,
    preset: options.Preset = "default",
    arch: options.Arch = None,
    pretrained: options.Pretrained = True,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    augment: options.Augment = None,
    bound_weight: options.BoundWeight = None,
    temper: options.Temper = None,
    resplit: options.Resplit = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    fast: options.Fast = True,
    **source: Any,
) -> None:
    """Train one model. The same command resumes an interrupted run."""
    model = mr.load_model(start) if start else None
    arguments = inputs.training_arguments(locals(), model)
    mr.train(method=method, start=model, **arguments)
    print(f"Model: {out / 'model.safetensors'}")
    if method == "smooth":
        print(f"Certify it with: medrobust audit ... --smooth {arguments['threat'].eps:g}")
