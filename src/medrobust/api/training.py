"""Training one model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from torch import nn

from medrobust.api.arguments import Device, names, require_dataset
from medrobust.api.result import Result, finish
from medrobust.auditing.config import AuditConfig, chosen_attacks
from medrobust.auditing.inputs.selection import Selection, select_cases
from medrobust.auditing.run import Request
from medrobust.data.dataset import Dataset
from medrobust.devices import choose_device
from medrobust.errors import InputError
from medrobust.models.architectures import bare_name
from medrobust.models.classifier import Classifier
from medrobust.models.importing.adopting import adopted
from medrobust.progress import Progress
from medrobust.runs.call import describe_call
from medrobust.runs.folder import claimed
from medrobust.threats import Threat
from medrobust.training.job import Job
from medrobust.training.methods import prepared_for, require_options
from medrobust.training.recipe import Choices


def train(
    data: Dataset,
    method: str = "steady",
    threat: Threat | None = None,
    *,
    start: nn.Module | None = None,
    classes: str | Sequence[str] | None = None,
    out: str | Path | None = None,
    preset: str = "default",
    seed: int = 0,
    resplit: bool = False,
    device: Device = None,
    fast: bool = True,
    progress: bool | None = None,
    **choices: Unpack[Choices],
) -> Classifier:
    """Train one model, and return it on the CPU, in evaluation mode.

    Args:
        data: From `load_dataset`.
        method: A training method's name. It may name its own ball, as in "arub:l1".
        threat: The perturbation to train against.
        start: A trained model to build on. It is left as it is.
        classes: The order of the outputs of a `start` that came from a state dict.
        out: The folder to save to. The same call resumes from the last epoch's checkpoint there.
        preset: "default" or "thesis".
        seed: Seeds the split, the first weights and the batches.
        resplit: Ignore the split that the data declares, and draw a new one.
        device: Where to train. By default a GPU, if there is one.
        fast: False runs plain float32 PyTorch.
        progress: Whether to show progress. By default, on a terminal or in a notebook.
        choices: `arch`, `pretrained`, `epochs`, `batch_size`, `learning_rate` and `augment`; and `bound_weight`,
            `temper` and `rivals`, each of which is refused by a method that does not have it.
    """
    call = describe_call("train", locals())
    reporter, where = Progress(progress), choose_device(device)
    job = _job(data, method, threat, start, classes, preset, choices, seed, resplit, fast, reporter)
    if threat is not None and threat.eps and not job.threat.eps:
        reporter.warn(f"{method} trains against no perturbation, so ε plays no part.")
    return job.run(Path(out) if out else None, where, reporter, method, call).model


def harden(
    model: nn.Module,
    data: Dataset,
    method: str = "steady",
    threat: Threat | None = None,
    *,
    classes: str | Sequence[str] | None = None,
    quick: bool = False,
    budget: float | None = None,
    iterations: int | None = None,
    out: str | Path | None = None,
    replace: bool = False,
    preset: str = "default",
    seed: int = 0,
    resplit: bool = False,
    device: Device = None,
    fast: bool = True,
    progress: bool | None = None,
    **choices: Unpack[Choices],
) -> tuple[Classifier, Result]:
    """Train a copy of `model` further, and audit it before and after on the same test patients.

    Returns the new model, on the CPU, and the audit. `model` is `train`'s `start`. `quick`, `budget`, `iterations` and
    `replace` are those of `audit`, and all other arguments those of `train`.
    """
    call = describe_call("harden", locals())
    if threat is None:
        raise InputError("Hardening needs a threat to train against and to attack with.")
    reporter, where, folder = Progress(progress), choose_device(device), Path(out) if out else None
    job = _job(data, method, threat, model, classes, preset, choices, seed, resplit, fast, reporter)
    assert isinstance(job.start, Classifier)
    ball, test, attacks = (
        job.threat if job.threat.eps else threat,
        job.splits.for_audit,
        chosen_attacks(None, quick=quick),
    )
    grid = [float(ball.eps) / 2, float(ball.eps)]
    settings = AuditConfig(grid, ball.norm, attacks, seed=seed, fast=fast, budget=budget, iterations=iterations)
    select_cases(job.start, test, Selection(), reporter)  # fail now if it has seen them all
    with claimed(folder, call, replace=replace):
        hardened = job.run(folder, where, reporter, method, call).model
        request = Request({"before": job.start, "after": hardened}, test, settings, where, reporter, folder)
        return hardened, finish([request.run()], {"call": call}, folder)


def _job(
    data: Dataset,
    method: str,
    threat: Threat | None,
    start: nn.Module | None,
    classes: str | Sequence[str] | None,
    preset: str,
    choices: Choices,
    seed: int,
    resplit: bool,
    fast: bool,
    progress: Progress,
) -> Job:
    data, first = require_dataset(data), None
    require_options([method], choices)
    if start is None and classes is not None:
        raise InputError(
            "--classes orders the outputs of a model to start from. Give one with --from, or leave it out."
        )
    if start is not None:
        first = adopted(start, names(classes or data.classes), data.positive, data.window)
        if classes is not None and tuple(names(classes)) != first.classes:
            raise InputError(
                f"The model to start from has the classes {', '.join(first.classes)}. Leave --classes out."
            )
        if bare_name(choices.get("arch") or "") == bare_name(first.arch):
            choices = {**choices, "arch": first.arch}
    data = prepared_for(preset, method, data, first, progress)
    job = Job.plan(
        data, method, threat, preset=preset, choices=choices, seed=seed, resplit=resplit, fast=fast, start=first
    )
    progress.say(job.description)
    return job
