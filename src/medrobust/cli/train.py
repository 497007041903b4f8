from typing import Annotated

from typer import Option

import medrobust as mr
from medrobust.cli import inputs, options


def train(
    data: options.Data,
    method: Annotated[str, Option(metavar="M", help="nominal, fgsm, pgd or arub. M:NORM names a ball, as in arub:l1.")],
    out: options.Out,
    eps: options.TrainingEps = None,
    norm: options.Norm = "linf",
    preset: options.Preset = "default",
    arch: options.Arch = None,
    pretrained: options.Pretrained = True,
    size: options.Size = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    augment: options.Augment = None,
    resplit: options.Resplit = False,
    positive: options.Positive = None,
    images: options.Images = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    fast: options.Fast = True,
) -> None:
    """Train one model. The same command resumes an interrupted run."""
    mr.train(method=method, **inputs.training_arguments(locals()))
    print(f"Model: {out / 'model.safetensors'}")
