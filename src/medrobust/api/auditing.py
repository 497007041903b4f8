"""Auditing models."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from medrobust.api.arguments import Device, Eps, class_name, each, eps_list, names
from medrobust.api.result import Result, finish
from medrobust.auditing.config import AuditConfig, chosen_attacks
from medrobust.auditing.inputs.eval_set import Data
from medrobust.auditing.inputs.selection import Selection
from medrobust.auditing.run import Reading, Request
from medrobust.auditing.tables.requirements import Requirement
from medrobust.devices import choose_device
from medrobust.progress import Progress
from medrobust.runs.call import describe_call
from medrobust.runs.folder import claimed


def audit(
    model: nn.Module | Mapping[str, nn.Module],
    data: Data,
    eps: Eps | Iterable[Eps] = (),
    *,
    norm: str = "linf",
    attacks: str | Sequence[str] | None = None,
    quick: bool = False,
    surrogate: nn.Module | None = None,
    steps: int = 10,
    budget: float | None = None,
    iterations: int | None = None,
    smooth: float | None = None,
    smooth_samples: int = 1000,
    outputs: str = "auto",
    output_index: int | None = None,
    classes: str | Sequence[str] | None = None,
    positive: str | int | None = None,
    threshold: float | Sequence[float] | None = None,
    sensitivity: float | None = None,
    groups: Sequence[Any] | None = None,
    by: str | Sequence[str] | Mapping[str, Sequence[Any]] = (),
    require: str | Sequence[str] = (),
    export: bool = False,
    name: str = "model",
    batch_size: int | None = None,
    out: str | Path | None = None,
    replace: bool = False,
    seed: int = 0,
    device: Device = None,
    fast: bool = True,
    progress: bool | None = None,
) -> Result:
    """Attack a model that takes images in [0, 1], at each ε, and prove what is left. The model is unchanged.

    `model` may be several by name, which are compared on the same patients. `data` is a Dataset, whose test split is
    used if it has one, or a pair of tensors (images, labels). With `out`, the results are saved there, and the same
    call goes on from where it stopped. docs/auditing.md explains the options.
    """
    eps = eps_list(eps)
    call = describe_call("audit", locals())
    requirements = [Requirement.read(text) for text in each(require)]
    grid = [*eps, *(requirement.eps for requirement in requirements)]
    chosen = chosen_attacks(None if attacks is None else names(attacks), quick=quick)
    columns = by if isinstance(by, Mapping) else names(by)
    request = Request(
        model if isinstance(model, Mapping) else {name: model},
        data,
        AuditConfig(
            grid, norm, chosen, steps, True, batch_size, seed, fast, budget, smooth, smooth_samples, export, iterations
        ),
        choose_device(device),
        Progress(progress),
        Path(out) if out else None,
        Selection(class_name(positive), None if classes is None else names(classes), groups, columns),
        Reading(outputs, output_index, threshold, sensitivity),
        requirements,
        surrogate,
    )
    with claimed(request.out, call, replace=replace):
        return finish([request.run()], {"call": call}, request.out)
