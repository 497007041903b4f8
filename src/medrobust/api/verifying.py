"""Deciding a property of a network."""

from pathlib import Path

from medrobust.api.arguments import Device
from medrobust.bounds.vnnlib.verify import Verdict, verify_property
from medrobust.deadline import Deadline
from medrobust.devices import choose_device


def verify(network: str | Path, specification: str | Path, *, timeout: float = 300, device: Device = None) -> Verdict:
    """Decide a VNN-LIB property of an ONNX network. `str()` of the verdict is VNN-COMP's result format."""
    return verify_property(Path(network), Path(specification), Deadline(timeout), choose_device(device))
