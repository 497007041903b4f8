from typing import Annotated, Any

from typer import Option

import medrobust as mr
from medrobust.cli import inputs, options
from medrobust.cli.output import conclude

_PASSED_ON = ("methods", "repeats", "audit_eps", "attacks", "quick", "steps", "budget", "iterations", "replace")


@options.with_groups(options.TRAINING, options.DATA)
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
    iterations: options.Iterations = None,
    replace: options.Replace = False,
    ray: Annotated[
        str | None, Option(metavar="[ADDRESS]", help="Spread the models over a Ray cluster, or over this machine.")
    ] = None,
    **shared: Any,
) -> None:
    """Train several methods, attack every model, and compare them in one report.

    The same command resumes an interrupted run.
    """
    given = inputs.all_options(locals())
    arguments = inputs.training_arguments(given) | {name: given[name] for name in _PASSED_ON}
    conclude(mr.study(**arguments, ray=ray or False), out)
