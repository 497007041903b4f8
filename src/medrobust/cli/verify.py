from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import medrobust as mr
from medrobust.cli import options
from medrobust.deadline import Deadline


def verify(
    network: Annotated[Path, Argument(metavar="NET.onnx")],
    specification: Annotated[Path, Argument(metavar="PROPERTY.vnnlib", help="VNN-LIB 1, gzipped or not.")],
    timeout: Annotated[float, Option(metavar="SECONDS", min=0, help="The time limit, loading included.")] = 300,
    device: options.Device = "auto",
) -> None:
    """Decide a property of a network. Prints sat and a counterexample, unsat, timeout or unknown."""
    deadline, branch_and_bound = Deadline(timeout), mr.verify  # the clock starts before PyTorch is imported
    print(branch_and_bound(network, specification, timeout=deadline.left, device=device))
