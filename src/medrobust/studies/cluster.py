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
from medrobust.studies.run import EntryResult, FailedEntry, announce, costs, run_study
from medrobust.version import __version__

try:
    import ray
except ImportError:
    raise InputError("--ray needs Ray. Install medrobust with its extra, as in pip install '.[ray]'.") from None

_RETRIES = 5


def run_on_ray(
    study: Study, entries: Sequence[Entry], address: bool | str, device: str | torch.device | None, progress: Progress
) -> tuple[list[EntryResult], str]:
    """The results, in order, and the workers' hardware. A lost worker's task resumes from its last checkpoint."""
    if parallel.world_size() > 1:
        raise InputError("A study runs under torchrun or with --ray, not both.")
    results: dict[int, EntryResult] = {}
    hardware, cost = set(), [sum(costs(entry, study.settings)) for entry in entries]
    with _connected(address), _marker_file(study.out) as marker, progress.task("Study", sum(cost)) as task:
        kind = _kind_of_device(device)
        shared = ray.put(replace(study, data=study.data.portable(), out=study.out and study.out.absolute()))
        work = _as_task(_work, kind)
        # The longest first, so that none is left to run alone at the end.
        pending = {
            work.remote(shared, entries[index].name, entries[index].repeat, kind, marker, __version__): index
            for index in sorted(range(len(entries)), key=lambda index: -cost[index])
        }
        try:
            while pending:
                (done,), _ = ray.wait(list(pending))
                entry = entries[index := pending.pop(done)]
                try:
                    results[index], worker = ray.get(done)
                    hardware.add(worker)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except ray.exceptions.RayError as error:
                    cause = f"Its worker was lost {_RETRIES + 1} times ({type(error).__name__})."
                    results[index] = FailedEntry(entry.name, entry.repeat, cause)
                task.advance(cost[index])
                announce(results[index], len(results), len(entries), task, progress)
        finally:
            for unfinished in pending:
                ray.cancel(unfinished, force=True)
    return [results[index] for index in range(len(entries))], f"Ray workers on {' and '.join(sorted(hardware))}"


def _as_task(function: Callable[..., Any], kind: str) -> Any:
    # A process keeps its first GPU and that GPU's memory, so each GPU task needs a new worker.
    gpu: dict[str, Any] = {"num_gpus": 1, "max_calls": 1} if kind == "cuda" else {}
    return ray.remote(num_cpus=1, max_retries=_RETRIES, **gpu)(function)


def _work(study: Study, name: str, repeat: int, kind: str, marker: Path | None, wanted: str) -> tuple[EntryResult, str]:
    if wanted != __version__:
        raise InputError(f"A Ray worker has medrobust {__version__}, but this machine has {wanted}.")
    if marker and not marker.exists():
        raise InputError(f"A Ray worker cannot see {marker.parent}. Put --out on a drive that every machine shares.")
    device = choose_device(kind)
    return run_study([study.entry(name, repeat)], study.settings, device, Progress(False))[0], describe_device(device)


def _kind_of_device(device: str | torch.device | None) -> str:
    kinds = ["cpu", "cuda"] if ray.cluster_resources().get("GPU") else ["cpu"]
    kind = kinds[-1] if device in (None, "auto") else str(device)
    if kind not in kinds:
        raise InputError(f"This Ray cluster cannot give the device {kind}. Use auto, {' or '.join(kinds)}.")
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
def _marker_file(out: Path | None) -> Iterator[Path | None]:
    """A temporary file in `out`, by which a worker can tell that it sees the same folder."""
    if not out:
        yield None
        return
    remove_scratch(out, ["ray"])
    (marker := scratch_path(out.absolute() / "ray")).touch()
    try:
        yield marker
    finally:
        marker.unlink(missing_ok=True)
