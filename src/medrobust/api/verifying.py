"""Deciding a property of a network."""

from pathlib import Path

from medrobust.api.arguments import Device
from medrobust.bounds.vnnlib.verify import Verdict, verify_property
from medrobust.deadline import Deadline
from medrobust.devices import choose_device


def verify(network: str | Path, specification: str | Path, *, timeout: float = 300, device: Device = None) -> Verdict:
    """Decide a VNN-LIB property of an ONNX network, by branch and bound.

    Args:
        network: The .onnx file.
        specification: The property, in VNN-LIB 1, gzipped or not.
        timeout: The time limit in seconds, loading included.
        device: Where to compute, such as "cpu" or "cuda:1". Default: a GPU, if there is one.

    Returns:
        A verdict whose `word` is "sat" (the counterexample is in `inputs` and `outputs`), "unsat" (the property
        holds), "timeout" or "unknown". Its `str()` is VNN-COMP's result format.

    Raises:
        InputError: If a file cannot be read, or the two do not fit each other.
    """
    return verify_property(Path(network), Path(specification), Deadline(timeout), choose_device(device))
