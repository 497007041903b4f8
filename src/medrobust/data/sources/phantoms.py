"""Synthetic chest phantoms, for the demo and the benchmarks. They show no real anatomy.

A diseased phantom has two signs. One is a visible nodule, which is sometimes too faint to be sure of. The other
is a fine grain of about two grey levels, like the mark of the scanner that sick patients are sent to.
An ordinary model leans on the grain, which a small perturbation can erase or fake.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medrobust.files import atomic_write

_GRAIN = 2 / 255


def write_phantoms(path: Path, *, size: int = 32, train: int = 1536, val: int = 192, test: int = 400) -> None:
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {"class_names": np.array(["normal", "nodule"]), "synthetic": np.array(True)}
    for split, count in (("train", train), ("val", val), ("test", test)):
        labels = np.arange(count) % 2
        arrays[f"{split}_images"] = np.stack([_phantom(size, bool(label), random) for label in labels])
        arrays[f"{split}_labels"] = labels
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def _phantom(size: int, diseased: bool, random: np.random.Generator) -> NDArray[np.uint8]:
    down, across = np.meshgrid(*[np.linspace(-1, 1, size)] * 2, indexing="ij")

    def blob(x: float, y: float, width: float, height: float, sharpness: float) -> NDArray[Any]:
        distance = np.hypot((across - x) / width, (down - y) / height)
        return np.asarray(0.5 - 0.5 * np.tanh(sharpness * (distance - 1)))

    spread, height = random.uniform(0.38, 0.46), random.uniform(0.6, 0.74)
    lungs = sum(blob(side * spread, -0.05, 0.3, height, 5) for side in (-1, 1))
    ribs = 0.035 * np.sin(11 * (down + 0.25 * across**2) + random.uniform(0, 2 * np.pi))
    image = 0.1 + random.uniform(0.5, 0.62) * blob(0, 0.05, 0.92, 1.1, 8) + lungs * (ribs - 0.33)
    image += 0.18 * blob(0.14, 0.3, random.uniform(0.2, 0.28), 0.26, 4)

    # Normal lungs have faint shadows too, so the nodule alone does not settle every case.
    contrast = random.uniform(0.08, 0.45) if diseased else random.uniform(0, 0.12)
    radius = random.uniform(0.12, 0.18)
    image += contrast * blob(random.choice([-1, 1]) * spread, random.uniform(-0.45, 0.1), radius, radius, 3)
    grain = random.normal(_GRAIN if diseased else 0.0, _GRAIN / 4)
    image += grain * (-1.0) ** np.add.outer(np.arange(size), np.arange(size))
    image += random.normal(0, 0.004, image.shape)
    return np.asarray(np.rint(255 * image.clip(0, 1)), np.uint8)
