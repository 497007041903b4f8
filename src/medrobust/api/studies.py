"""Comparing methods."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from medrobust.api.arguments import Device, Eps, eps_list, names, require_dataset
from medrobust.api.data import load_dataset
from medrobust.api.result import Result, finish
from medrobust.auditing.config import FIRST, AuditConfig, chosen_attacks
from medrobust.auditing.tables.provenance import describe_run
from medrobust.data.dataset import Dataset
from medrobust.data.sources.phantoms import write_phantoms
from medrobust.devices import choose_device, describe_device
from medrobust.errors import InputError
from medrobust.files import require_own
from medrobust.progress import Progress
from medrobust.runs.call import describe_call
from medrobust.runs.folder import claimed, require_own_results
from medrobust.studies.plan import THESIS_LARGEST_EPS, THESIS_METHODS, THESIS_REPEATS, Study, eps_grid
from medrobust.studies.run import collect, run_study
from medrobust.threats import Threat
from medrobust.training.methods import default_size, prepared_for, require_options
from medrobust.training.recipe import THESIS_EPS, Choices

_DEMO_ITERATIONS = 40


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
    iterations: int | None = None,
    out: str | Path | None = None,
    replace: bool = False,
    ray: bool | str = False,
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
    same call goes on from where it stopped. `ray` is a Ray cluster's address, or True for one on this machine.
    """
    methods = dict(methods) if isinstance(methods, Mapping) else {name: Choices() for name in names(methods)}
    repeats = (THESIS_REPEATS if preset == "thesis" else 3) if repeats is None else repeats
    audit_eps = None if audit_eps is None else eps_list(audit_eps)
    call = describe_call("study", locals())
    require_options(methods, choices)
    for method, own in methods.items():
        require_options([method], own)
    # Under Ray the GPUs may all be on other machines.
    started, reporter, where = time.perf_counter(), Progress(progress), choose_device("cpu" if ray else device)
    thesis, folder = preset == "thesis", Path(out) if out else None
    if threat is None and not thesis:
        raise InputError("A study needs an ε to train against and to attack with, such as --eps 1/255.")
    threat = threat or Threat(THESIS_EPS)
    if audit_eps is None:
        audit_eps = eps_grid(max(float(threat.eps), THESIS_LARGEST_EPS if thesis else 0))
    if attacks is None and thesis and not quick:
        attacks = FIRST
    chosen = chosen_attacks(None if attacks is None else names(attacks), quick=quick)
    if any(name.startswith("transfer") for name in chosen):
        raise InputError("A study has no surrogate to transfer from. Use audit, with --surrogate.")
    settings = AuditConfig(
        audit_eps, threat.norm, chosen, steps, not thesis, None, seed, fast, budget, iterations=iterations
    )
    # Every method sees the same images, so all of them take the smallest size that any needs.
    smallest = min(methods, key=lambda method: default_size(preset, method, 2**16), default="")
    data = prepared_for(preset, smallest, require_dataset(data), None, reporter)
    plan = Study(
        data, {m: choices | own for m, own in methods.items()}, threat, repeats, preset, resplit, settings, folder
    )
    entries = plan.entries()
    reporter.say(entries[0].job.description)
    with claimed(folder, call, replace=replace):
        if ray:
            from medrobust.studies.cluster import run_on_ray

            outcomes, hardware = run_on_ray(plan, entries, ray, device, reporter)
        else:
            outcomes, hardware = run_study(entries, settings, where, reporter), describe_device(where)
        results, failures = collect(outcomes)
        run = describe_run("study", data, settings, where, time.perf_counter() - started)
        run |= {"device": hardware, "methods": list(methods), "repeats": repeats, "resplit": resplit}
        return finish([results], run | {"failures": failures, "call": call}, folder)


def demo(out: str | Path, *, device: Device = None, progress: bool | None = None) -> Result:
    """The thesis's five methods and one made for proofs, on synthetic chest phantoms. It needs no download.

    The images, models and results go to the folder `out`. `device` and `progress` are as for `study`.
    """
    phantoms = Path(out) / "synthetic-phantoms.npz"
    require_own(phantoms, _are_phantoms)
    require_own_results(Path(out))
    has_run_here = phantoms.exists()
    if not has_run_here:
        write_phantoms(phantoms)
    return study(
        load_dataset(phantoms, progress=progress),
        dict.fromkeys(THESIS_METHODS, Choices(epochs=8))
        | {"arub": Choices(epochs=12, batch_size=16), "ibp": Choices(epochs=40)},
        Threat(4 / 255),
        repeats=1,
        audit_eps=[levels / 255 for levels in (1, 2, 4)],
        iterations=_DEMO_ITERATIONS,
        out=out,
        replace=has_run_here,  # the demo has no --replace, and another version's may have had other settings
        device=device,
        progress=progress,
    )


def _are_phantoms(path: Path) -> bool:
    with np.load(path) as arrays:
        return bool(arrays["synthetic"]) and arrays["class_names"].tolist() == ["normal", "nodule"]
