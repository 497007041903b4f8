from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import medrobust as mr
from medrobust.cli import inputs, options
from medrobust.cli.output import conclude


def audit(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model.safetensors file of medrobust's, or a .onnx file.")],
    data: options.Data,
    eps: Annotated[str, Option(metavar="E,E", help="The perturbations to attack with, as 0.001,1/255.")],
    out: options.Out,
    norm: options.Norm = "linf",
    attacks: options.Attacks = "fgsm,pgd",
    steps: options.Steps = 10,
    budget: options.Budget = None,
    smooth: Annotated[
        float | None, Option(metavar="SIGMA", help="Also certify the smoothed classifier, with noise of this size.")
    ] = None,
    smooth_samples: Annotated[int, Option(metavar="N", help="Noisy copies of each image.")] = 1000,
    batch_size: options.BatchSize = None,
    positive: options.Positive = None,
    images: options.Images = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    fast: options.Fast = True,
) -> None:
    """Attack a model on images that it has not learned from, prove what can be proved, and write a report."""
    classifier = mr.load_model(model)
    dataset = inputs.dataset(locals(), size=classifier.size, channels=classifier.channels, positive=None)
    out.mkdir(parents=True, exist_ok=True)  # fail now, not after the attacks
    result = mr.audit(
        classifier,
        dataset,
        eps,
        norm=norm,
        attacks=attacks,
        steps=steps,
        budget=budget,
        smooth=smooth,
        smooth_samples=smooth_samples,
        positive=positive,
        name=model.stem,
        batch_size=batch_size,
        seed=seed,
        device=device,
        fast=fast,
        progress=True,
    )
    result.save(out)
    conclude(result, out)
