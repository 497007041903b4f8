from pathlib import Path
from typing import Annotated, Any

from typer import Option

import medrobust as mr
from medrobust.cli import inputs, model_options, options
from medrobust.cli.output import conclude, console, show_model

_METHODS = (
    "steady, nominal, fgsm, fast, pgd, arub, trades, mart, mpadvt or distill. "
    "For proofs: ibp, mtl-ibp, pvt, pvt-direct, wong-kolter, rub or smooth. "
    "On a trained model: verifier or rub-head. M:NORM names a ball, as in arub:l1."
)
_OF_THE_AUDIT = ("quick", "budget", "iterations", "replace")


@options.with_groups(options.TRAINING, options.DATA)
def train(
    data: options.Data,
    out: options.Out,
    method: Annotated[str, Option(metavar="M", help=_METHODS)] = "steady",
    eps: options.TrainingEps = None,
    norm: options.Norm = "linf",
    start: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="A trained model to harden, and compare with.")
    ] = None,
    weights: model_options.Weights = None,
    transform_input: model_options.TransformInput = None,
    normalise: options.Normalise = None,
    classes: options.Classes = None,
    quick: options.Quick = False,
    budget: options.Budget = None,
    iterations: options.Iterations = None,
    replace: options.Replace = False,
    **shared: Any,
) -> None:
    """Train one model. The same command resumes an interrupted run."""
    given, result = inputs.all_options(locals()), None
    if start is None:
        inputs.refuse_unused(
            given, ("weights", "transform_input", "normalise", "classes"), "the model given with --from"
        )
    model = inputs.models_from([start], given, inputs.size_for_state_dict(given))[0] if start else None
    arguments = inputs.training_arguments(given, inputs.unwrapped(model))
    # A verifier changes no answer, and rub-head's ε is not one of images.
    if model is None or arguments["threat"] is None or method.partition(":")[0] in ("verifier", "rub-head"):
        inputs.refuse_unused(given, _OF_THE_AUDIT, "the audit that follows hardening a --from model at an --eps")
        mr.train(method=method, start=model, classes=classes, **arguments)
    else:
        arguments |= {name: given[name] for name in _OF_THE_AUDIT}
        result = mr.harden(model, method=method, classes=classes, **arguments)[1]
    show_model(out)
    if method == "smooth":
        console().print(f"Certify it with: medrobust audit ... --smooth {arguments['threat'].eps:g}")
    if result:
        conclude(result, out)
