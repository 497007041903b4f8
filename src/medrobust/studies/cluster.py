"""Spreading a study's models over a Ray cluster, one task for each."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from medrobust import parallel
from medrobust.devices import choose_device, describe_device
from medrobust.errors import InputError
from medrobust.files import remove_scratch, scratch_path
from medrobust.progress import Progress
from medrobust.studies.plan import Entry, Study
from medrobust.studies.run import Failure, Outcome, announce, costs, run_entry
from medrobust.version import __version__

try:
    import ray
except ImportError:
    raise InputError("--ray needs Ray. Install medrobust with its extra, as in pip install '.[ray]'.") from None

_RETRIES = 5


def run_on_ray(
    study: Study, entries: Sequence[Entry], address: bool | str, device: str | torch.device | None, progress: Progress
) -> tuple[list[Outcome], str]:
    """The outcomes, in order, and the workers' hardware. A lost worker's task goes on from its last checkpoint."""
    if parallel.world_size() > 1:
        raise InputError("A study runs under torchrun or with --ray, not both.")
    outcomes: dict[int, Outcome] = {}
    hardware, weights = set(), [sum(costs(entry, study.settings)) for entry in entries]
    with _connected(address), _marked(study.out) as mark, progress.task("Study", sum(weights)) as whole:
        kind = _kind_of_device(device)
        shared = ray.put(replace(study, data=study.data.portable(), out=study.out and study.out.absolute()))
        task = _as_task(_work, kind)
        # The longest first, so that none is left to run alone at the end.
        pending = {
            task.remote(shared, entries[number].name, entries[number].repeat, kind, mark, __version__): number
            for number in sorted(range(len(entries)), key=lambda number: -weights[number])
        }
        try:
            while pending:
                (done,), _ = ray.wait(list(pending))
                entry = entries[number := pending.pop(done)]
                try:
                    outcomes[number], where = ray.get(done)
                    hardware.add(where)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except ray.exceptions.RayError as error:
                    cause = f"Its worker was lost {_RETRIES + 1} times ({type(error).__name__})."
                    outcomes[number] = Failure(entry.name, entry.repeat, cause)
                whole.advance(weights[number])
                announce(outcomes[number], len(outcomes), len(entries), whole, progress)
        finally:
            for left in pending:
                ray.cancel(left, force=True)
    return [outcomes[number] for number in range(len(entries))], f"Ray workers on {' and '.join(sorted(hardware))}"


def _as_task(function: Callable[..., Any], kind: str) -> Any:
    if kind == "cuda":
        # A process keeps its first GPU and that GPU's memory, so each task needs a new worker.
        return ray.remote(num_cpus=1, num_gpus=1, max_calls=1, max_retries=_RETRIES)(function)
    return ray.remote(num_cpus=1, max_retries=_RETRIES)(function)


def _work(study: Study, name: str, repeat: int, kind: str, mark: Path | None, version: str) -> tuple[Outcome, str]:
    if version != __version__:
        raise InputError(f"A Ray worker has medrobust {__version__}, but this machine has {version}.")
    if mark and not mark.exists():
        raise InputError(f"A Ray worker cannot see {mark.parent}. Put --out on a drive that every machine shares.")
    device = choose_device(kind)
    return run_entry(study.entry(name, repeat), study.settings, device, Progress(False)), describe_device(device)


def _kind_of_device(device: str | torch.device | None) -> str:
    has_gpus = bool(ray.cluster_resources().get("GPU"))
    kind = ("cuda" if has_gpus else "cpu") if device in (None, "auto") else str(device)
    if kind not in ("cpu", *["cuda"] * has_gpus):
        raise InputError(f"This Ray cluster cannot give the device {kind}. Use auto, cpu{' or cuda' * has_gpus}.")
    return kind


@contextmanager
def _connected(address: bool | str) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    where: dict[str, Any] = {"address": "local", "include_dashboard": False}
    try:
        ray.init(**(where if address in (True, "local") else {"address": address}), logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot reach a Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _marked(out: Path | None) -> Iterator[Path | None]:
    """A file by which workers can tell that they see this very folder."""
    if not out:
        yield None
        return
    remove_scratch(out, ["ray"])
    (mark := scratch_path(out.absolute() / "ray")).touch()
    try:
        yield mark
    finally:
        mark.unlink(missing_ok=True)
