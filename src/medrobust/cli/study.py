from typing import Annotated, Any

from typer import Option

import medrobust as mr
from medrobust.cli import inputs, options
from medrobust.cli.output import conclude


@inputs.with_data_options
def study(
    data: options.Data,
    out: options.Out,
    methods: Annotated[
        str, Option(metavar="M,M:NORM", help="The methods to compare.")
    ] = "nominal,fgsm,pgd,arub,arub:l1",
    eps: options.TrainingEps = None,
    repeats: Annotated[int | None, Option(metavar="N", help="Models of each method. Default: 3; thesis: 10.")] = None,
    audit_eps: Annotated[
        str | None, Option(metavar="E,E", help="Where to attack. Default: ten steps up to --eps.")
    ] = None,
    norm: options.Norm = "linf",
    attacks: options.Attacks = None,
    quick: options.Quick = False,
    steps: options.Steps = 10,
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
    """Train several methods, attack every model, and compare them in one report."""
    shared = inputs.training_arguments(locals())
    conclude(
        mr.study(
            methods=methods,
            repeats=repeats,
            audit_eps=audit_eps,
            attacks=attacks,
            quick=quick,
            steps=steps,
            budget=budget,
            **shared,
        ),
        out,
    )
