"""MedMNIST's 2-D sets (Yang et al., 2023): their class names, and their files by name and size."""

import hashlib
import json
import re
from functools import cache
from http.client import HTTPException
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from medrobust.data.cache import cache_folder
from medrobust.errors import InputError
from medrobust.files import atomic_write
from medrobust.progress import Progress

ADDRESS = "https://zenodo.org/records/10519652/files/{}?download=1"
_NAME = re.compile(r"([a-z]+)(?:_(28|64|128|224))?")


@cache
def known_sets() -> dict[str, dict[str, Any]]:
    return json.loads(files(__package__).joinpath("medmnist.json").read_text())  # type: ignore[no-any-return]


def metadata_of(path: Path) -> dict[str, Any]:
    """The classes and positive class of the set that this file is named after. Empty for any other file."""
    return known_sets().get(re.split("[^a-z]", path.stem.lower())[0], {})


def fetch(name: str, size: int | None, progress: Progress) -> Path:
    """The file for a name such as `dermamnist` or `dermamnist_64`, downloaded once."""
    match = _NAME.fullmatch(name.lower())
    if not match or not (metadata := known_sets().get(match[1])):
        raise InputError(f"{name} does not exist.")
    side = match[2] or next((side for side in metadata["md5"] if int(side) >= (size or 0)), "224")
    path = cache_folder() / "medmnist" / f"{match[1]}{'' if side == '28' else f'_{side}'}.npz"
    checked = path.with_suffix(".checked")
    if not path.exists():
        progress.say(f"Downloading {path.name} (MedMNIST; {metadata['licence']})")
        _download(path, metadata["md5"][side], progress)
    elif not checked.exists() or checked.stat().st_mtime_ns < path.stat().st_ctime_ns:
        _require_checksum(path, metadata["md5"][side], f"{path} is not MedMNIST's file. Delete it, or replace it.")
    checked.touch()
    return path


def _download(path: Path, checksum: str, progress: Progress) -> None:
    address = ADDRESS.format(path.name)
    advice = f"Download {address} yourself, and put it at {path}."
    path.parent.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with atomic_write(path) as scratch:
        try:
            with (
                urlopen(address, timeout=30) as response,
                scratch.open("wb") as file,
                progress.task("Downloading", int(response.headers.get("Content-Length") or 1)) as task,
            ):
                while block := response.read(2**20):
                    task.advance(file.write(block))
        except (OSError, HTTPException) as error:
            raise InputError(f"Cannot download {path.name}: {getattr(error, 'reason', error)}. {advice}") from error
        _require_checksum(scratch, checksum, f"The download of {path.name} has the wrong checksum. {advice}")


def _require_checksum(path: Path, checksum: str, message: str) -> None:
    with path.open("rb") as file:
        if hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() != checksum:
            raise InputError(message)
