"""The public functions, and the result that audits and studies return."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import torch
from torch import nn

from medrobust.bounds.verifying import Verdict, verify_property
from medrobust.data import loading
from medrobust.data.dataset import Dataset
from medrobust.data.options import SourceOptions, Window
from medrobust.data.phantoms import write_phantoms
from medrobust.deadline import Deadline
from medrobust.devices import choose_device
from medrobust.errors import InputError, require_choice
from medrobust.evaluation.cases import Data, Selection, select_cases
from medrobust.evaluation.provenance import describe_run
from medrobust.evaluation.request import Reading, Request
from medrobust.evaluation.requirements import Requirement
from medrobust.evaluation.results import Results, combine
from medrobust.evaluation.settings import FIRST, AuditSettings, chosen_attacks
from medrobust.models.adopting import adopted
from medrobust.models.classifier import Classifier, load_classifier
from medrobust.models.onnx_model import OnnxModel
from medrobust.models.prediction import predict_files
from medrobust.models.state_dicts import load_weights
from medrobust.progress import Progress
from medrobust.report.contact_sheet import write_contact_sheet
from medrobust.report.inventory import inventory
from medrobust.studies.plan import THESIS_LARGEST_EPS, THESIS_METHODS, THESIS_REPEATS, eps_grid, plan_study
from medrobust.studies.run import run_study
from medrobust.threat import Threat, parse_eps
from medrobust.training.job import Job
from medrobust.training.methods import default_size, prepared_for
from medrobust.training.recipe import PRESETS, THESIS_EPS, Choices

Eps = float | str
Device = str | torch.device | None


class Result(Results):
    """The tables of an audit or a study."""

    def save(self, folder: str | Path) -> Path:
        """Write report.html, results.csv, images.csv and run.json. Returns the report's path."""
        from medrobust.report.saving import save_results

        return save_results(self, Path(folder))


def load_dataset(
    path: str | Path,
    *,
    size: int | None = None,
    channels: int | None = None,
    positive: str | int | None = None,
    images: str | Path | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    sheet: str | None = None,
    where: str | Sequence[str] | None = None,
    map: str | Sequence[str] | Mapping[Any, str] | None = None,
    uncertain: str | None = None,
    window: str | Sequence[float] | None = None,
    dataset: str | None = None,
    preset: str = "default",
    skip_bad: bool = False,
    progress: bool | None = None,
    warn: bool = True,
) -> Dataset:
    """Open class folders, a label table, a .npz file or a MedMNIST set by name. Images are decoded once, into a cache.

    `size` defaults to a .npz file's own, and otherwise to 224. `positive` names the disease. docs/data.md has the rest.
    """
    require_choice("preset", preset, PRESETS)
    rules = [f"{raw}={name}" for raw, name in map.items()] if isinstance(map, Mapping) else _each(map)
    columns = image_column, label_column, group_column
    options = SourceOptions(images, *columns, sheet, _each(where), tuple(rules), uncertain, dataset, preset == "thesis")
    return loading.load(
        Path(path),
        options,
        size=size,
        channels=channels,
        window=None if window is None else Window.read(window),
        positive=_name(positive),
        skip_bad=skip_bad,
        progress=Progress(progress, warns=warn),
    )


def check(data: Dataset, out: str | Path | None = None) -> dict[str, Any]:
    """The counts, groups, splits and problems of a data set. With `out`, it draws contact-sheet.png there."""
    if out is not None:
        write_contact_sheet(_require_dataset(data), Path(out) / "contact-sheet.png")
    return inventory(_require_dataset(data))


def train(
    data: Dataset,
    method: str,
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
    """Train one model. With `out`, it is saved there, and the same call resumes from the last epoch's checkpoint.

    `start` is a trained model to build on. It is left as it is. For a state dict, `classes` orders its outputs.
    """
    reporter, where = Progress(progress), choose_device(device)
    job = _job(data, method, threat, start, classes, preset, choices, seed, resplit, fast, reporter)
    return job.run(Path(out) if out else None, where, reporter, method).model


def harden(
    model: nn.Module,
    data: Dataset,
    method: str,
    threat: Threat,
    *,
    classes: str | Sequence[str] | None = None,
    quick: bool = False,
    budget: float | None = None,
    out: str | Path | None = None,
    preset: str = "default",
    seed: int = 0,
    resplit: bool = False,
    device: Device = None,
    fast: bool = True,
    progress: bool | None = None,
    **choices: Unpack[Choices],
) -> tuple[Classifier, Result]:
    """Train a copy of `model` further, and audit it before and after on the same test patients."""
    reporter, where = Progress(progress), choose_device(device)
    job = _job(data, method, threat, model, classes, preset, choices, seed, resplit, fast, reporter)
    assert isinstance(job.start, Classifier)
    ball = job.threat if job.threat.eps else threat
    select_cases(job.start, job.splits.for_audit, Selection(), reporter)  # fail now if it has seen them all
    hardened = job.run(Path(out) if out else None, where, reporter, method).model
    result = audit(
        {"before": job.start, "after": hardened},
        job.splits.for_audit,
        [float(ball.eps) / 2, float(ball.eps)],
        norm=ball.norm,
        quick=quick,
        budget=budget,
        seed=seed,
        device=where,
        fast=fast,
        progress=progress,
    )
    if out:
        result.save(out)
    return hardened, result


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
    seed: int = 0,
    device: Device = None,
    fast: bool = True,
    progress: bool | None = None,
) -> Result:
    """Attack a model that takes images in [0, 1], at each ε, and prove what is left. The model is unchanged.

    `model` may be several by name, which are compared on the same patients. `data` is a Dataset, whose test split is
    used if it has one, or a pair of tensors (images, labels). docs/auditing.md explains the options.
    """
    started, reporter, where = time.perf_counter(), Progress(progress), choose_device(device)
    requirements = [Requirement.read(text) for text in _each(require)]
    grid = [*_eps_list(eps), *(requirement.eps for requirement in requirements)]
    chosen = chosen_attacks(None if attacks is None else _names(attacks), quick=quick)
    settings = AuditSettings(
        grid, norm, chosen, steps, True, batch_size, seed, fast, budget, smooth, smooth_samples, export
    )
    columns = by if isinstance(by, Mapping) else _names(by)
    results = Request(
        model if isinstance(model, Mapping) else {name: model},
        data,
        Selection(_name(positive), None if classes is None else _names(classes), groups, columns),
        Reading(outputs, output_index, threshold, sensitivity),
        settings,
        requirements,
        surrogate,
        where,
        reporter,
    ).run()
    run = describe_run("audit", data, settings, where, time.perf_counter() - started)
    run["data"]["grouped"] |= groups is not None
    return _result([results], run)


def study(
    data: Dataset,
    methods: str | Sequence[str] | Mapping[str, Choices] = THESIS_METHODS,
    threat: Threat | None = None,
    *,
    repeats: int | None = None,
    audit_eps: Eps | Iterable[Eps] | None = None,
    attacks: str | Sequence[str] | None = None,
    quick: bool = False,
    steps: int = 10,
    budget: float | None = None,
    out: str | Path | None = None,
    preset: str = "default",
    seed: int = 0,
    resplit: bool = False,
    device: Device = None,
    fast: bool = True,
    progress: bool | None = None,
    **choices: Unpack[Choices],
) -> Result:
    """Train each method `repeats` times against `threat`, and audit every model on its test split.

    `methods` may give each its own choices, as in `{"pgd": {}, "ibp": {"epochs": 60}}`.
    `audit_eps` defaults to ten steps up to the threat's ε. With `out`, models and results are saved there, and the
    same call goes on from where it stopped.
    """
    started, reporter, where = time.perf_counter(), Progress(progress), choose_device(device)
    thesis, folder = preset == "thesis", Path(out) if out else None
    if threat is None and not thesis:
        raise InputError("A study needs an ε to train against and to attack with, such as --eps 1/255.")
    threat = threat or Threat(THESIS_EPS)
    if audit_eps is None:
        audit_eps = eps_grid(max(float(threat.eps), THESIS_LARGEST_EPS if thesis else 0))
    if attacks is None and thesis and not quick:
        attacks = FIRST
    chosen = chosen_attacks(None if attacks is None else _names(attacks), quick=quick)
    if any(name.startswith("transfer") for name in chosen):
        raise InputError("A study has no surrogate to transfer from. Use audit, with --surrogate.")
    settings = AuditSettings(_eps_list(audit_eps), threat.norm, chosen, steps, not thesis, None, seed, fast, budget)
    # Every method sees the same images, so all of them take the smallest size that any needs.
    smallest = min(_names(methods), key=lambda method: default_size(preset, method, 2**16), default="")
    data = prepared_for(preset, smallest, _require_dataset(data), None, reporter)

    def job(method: str, repeat: int) -> Job:
        own = choices | methods[method] if isinstance(methods, Mapping) else choices
        return Job.plan(
            data, method, threat, preset=preset, choices=own, seed=seed + repeat, resplit=resplit, fast=fast
        )

    if repeats is None:
        repeats = THESIS_REPEATS if thesis else 3
    entries = plan_study(_names(methods), repeats, job, folder)
    reporter.say(entries[0].job.description)
    parts = run_study(entries, settings, where, reporter)
    run = describe_run("study", data, settings, where, time.perf_counter() - started)
    result = _result(parts, run | {"methods": _names(methods), "repeats": repeats, "resplit": resplit})
    if folder:
        result.save(folder)
    return result


def verify(network: str | Path, specification: str | Path, *, timeout: float = 300, device: Device = None) -> Verdict:
    """Decide a VNN-LIB property of an ONNX network. `str()` of the verdict is VNN-COMP's result format."""
    return verify_property(Path(network), Path(specification), Deadline(timeout), choose_device(device))


def load_model(path: str | Path, *, arch: str | None = None, size: int = 224) -> nn.Module:
    """A model on the CPU, in evaluation mode: a .safetensors file that medrobust saved, or a .onnx file.

    With `arch`, a timm or torchvision name, it is a state dict of that network, for images of `size`.
    """
    path = Path(path)
    if arch is not None:
        return load_weights(path, arch, size)
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin") and path.is_file():
        raise InputError(f"{path} is read as a state dict, which needs its network's name. Give it with --arch.")
    return OnnxModel(path).eval() if path.suffix.lower() == ".onnx" else load_classifier(path)


def predict(model: nn.Module, images: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """A row for each image file: `image`, `prediction`, and `p(CLASS)` for each class."""
    if not isinstance(model, Classifier):
        raise InputError("Only a model that medrobust saved says how to prepare an image and name its class.")
    return predict_files(model, [Path(path) for path in ([images] if isinstance(images, str | Path) else images)])


def demo(out: str | Path, *, device: Device = None, progress: bool | None = None) -> Result:
    """The thesis's five methods and one made for proofs, on synthetic chest phantoms. It needs no download."""
    phantoms = Path(out) / "synthetic-phantoms.npz"
    if not phantoms.exists():
        write_phantoms(phantoms)
    data = load_dataset(phantoms, progress=progress)
    methods = dict.fromkeys(THESIS_METHODS, Choices(epochs=8)) | {"ibp": Choices(epochs=40)}
    eps, threat = [levels / 255 for levels in (0.5, 1, 2, 3, 4)], Threat(4 / 255)
    return study(data, methods, threat, repeats=1, audit_eps=eps, budget=2, out=out, device=device, progress=progress)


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
    data, first = _require_dataset(data), None
    if start is not None:
        first = adopted(start, _names(classes or data.classes), data.positive, data.window)
        choices = choices if isinstance(start, Classifier) else {**choices, "arch": None}
    data = prepared_for(preset, method, data, first, progress)
    job = Job.plan(
        data, method, threat, preset=preset, choices=choices, seed=seed, resplit=resplit, fast=fast, start=first
    )
    progress.say(job.description)
    return job


def _result(parts: Sequence[Results], run: dict[str, object]) -> Result:
    return Result(**vars(combine(parts, run)))


def _require_dataset(data: Dataset) -> Dataset:
    if not isinstance(data, Dataset):
        raise InputError("Training data must come from load_dataset. For tensors, use an objective in your own loop.")
    return data


def _eps_list(eps: Eps | Iterable[Eps]) -> list[float]:
    values = _names(eps) if isinstance(eps, str) else eps if isinstance(eps, Iterable) else [eps]
    return [parse_eps(value) for value in values]


def _names(names: str | Iterable[str]) -> list[str]:
    return [text for name in (names.split(",") if isinstance(names, str) else names) if (text := str(name).strip())]


def _each(texts: str | Sequence[str] | None) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts or ())


def _name(label: str | int | None) -> str | None:
    return None if label is None else str(label)
