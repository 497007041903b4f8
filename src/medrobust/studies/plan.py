"""Which models a study trains, and where it attacks them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from medrobust.errors import InputError, require_positive
from medrobust.training.folder import RunFolder
from medrobust.training.job import Job

THESIS_METHODS = ("nominal", "fgsm", "pgd", "arub", "arub:l1")
THESIS_REPEATS = 10
THESIS_LARGEST_EPS = 0.005
_GRID_POINTS = 10


class Entry(NamedTuple):
    name: str
    repeat: int
    job: Job
    folder: Path | None


def eps_grid(largest: float) -> list[float]:
    # Rounded, so that the tables say 0.0015 and not 0.0014999999999999998.
    return [float(f"{largest * point / _GRID_POINTS:.12g}") for point in range(1, _GRID_POINTS)] + [largest]


def plan_study(methods: Sequence[str], repeats: int, job: Callable[[str, int], Job], out: Path | None) -> list[Entry]:
    """`job(method, repeat)` plans one model. A clash with earlier work in `out` is found before anything runs."""
    require_positive(number_of_repeats=repeats)
    if not methods:
        raise InputError("A study needs at least one method.")
    entries = []
    for repeat in range(repeats):
        for name in dict.fromkeys(methods):
            planned = job(name, repeat)
            folder = out and out / "models" / name.replace(":", "-") / str(repeat)
            if folder:
                RunFolder(folder, planned.settings)
            entries.append(Entry(name, repeat, planned, folder))
    return entries
