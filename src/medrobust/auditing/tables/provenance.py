"""What run.json says of where its numbers came from."""

import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch

from medrobust.auditing.config import AuditConfig
from medrobust.auditing.inputs.eval_set import Data
from medrobust.data.dataset import Dataset
from medrobust.devices import describe_device
from medrobust.version import __version__

FORMAT_VERSION = 1


def describe_run(kind: str, data: Data, config: AuditConfig, device: torch.device, seconds: float) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "timm", "numpy", "pillow")}
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": seconds,
        "versions": {"medrobust": __version__, "python": platform.python_version(), **libraries},
        "device": describe_device(device),
        "data": _describe_data(data),
        "audit": config.describe() | {"standard": config.is_standard},
    }


def _describe_data(data: Data) -> dict[str, Any]:
    if not isinstance(data, Dataset):
        return {"name": "tensors", "images": len(data[0]), "grouped": False, "synthetic": False, "warnings": []}
    return {
        "name": data.name,
        "digest": data.digest,
        "images": len(data),
        "size": data.size,
        "channels": data.channels,
        "window": data.window,
        "grouped": bool(data.rows.group.ne("").any()),
        "synthetic": data.source.synthetic,
        "options": data.source.options,
        "warnings": list(data.warnings),
    }
