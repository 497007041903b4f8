from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import medrobust as mr
from medrobust.cli import options
from medrobust.cli.groups import option, with_options
from medrobust.deadline import Deadline

_TIMEOUT = {"timeout": option(float, "SECONDS", "The time limit, loading included.", 300, min=0)}


@with_options({"Computing": _TIMEOUT | options.DEVICE})
def verify(
    network: Annotated[Path, Argument(metavar="NET.onnx", help="The network.")],
    specification: Annotated[Path, Argument(metavar="PROPERTY.vnnlib", help="VNN-LIB 1, gzipped or not.")],
    **given: Any,
) -> None:
    """Decide a property of a network. Prints sat and a counterexample, unsat, timeout or unknown."""
    deadline = Deadline(given["timeout"])
    decide = mr.verify  # this imports PyTorch, which counts against the limit
    print(decide(network, specification, timeout=deadline.left, device=given["device"]))
