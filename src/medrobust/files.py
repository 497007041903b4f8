"""Writing files safely: never half of one, never two runs in one folder, and never over a file of the user's."""

import io
import json
import os
import pickle
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from medrobust.errors import InputError
from medrobust.parallel import rank_zero_only

_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile)


def is_own(path: Path, recognise: Callable[[Path], object]) -> bool:
    """Whether medrobust wrote this file, going by its content. `recognise` may fail on a file of another format."""
    with suppress(*_UNREADABLE):
        return path.is_file() and bool(recognise(path))
    return False


def require_own(path: Path, recognise: Callable[[Path], object]) -> None:
    """Refuse if something that medrobust did not write is in the place of one of its files."""
    require_folder(path.parent)
    if os.path.lexists(path) and not is_own(path, recognise):
        raise InputError(
            f"{path} is in the way: medrobust writes a file of that name, and this one is not its own, or is damaged. "
            "Choose another folder for --out, or move the file."
        )


def require_folder(path: Path) -> None:
    """Refuse if a file is in the way of this folder, which need not exist yet."""
    for folder in (path, *path.parents):
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} is a file, not a folder. Choose another folder for --out, or move the file.")


def scratch_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")


def remove_scratch(folder: Path, names: Iterable[str]) -> None:
    """Delete the half-written files of a killed run, by their final names or patterns. The folder must be locked."""
    for name in names:
        for scratch in folder.glob(f".{name}.{'[0-9a-f]' * 8}.part"):
            scratch.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_path(path)
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def read_run_record(path: Path, newest_version: int) -> dict[str, Any]:
    """The content of a run.json or a training.json, whose `format_version` must be one that this code can read."""
    record = read_json(path)
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise InputError(f"{path} was not written by medrobust.")
    if record["format_version"] > newest_version:
        raise InputError(f"{path} was written by a newer medrobust. Upgrade to read it.")
    return record


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each setting that differs. One that is missing counts as None."""
    pairs = {name: (before.get(name), now.get(name)) for name in (*now, *before)}
    return [
        f"another {name}" if isinstance(old, dict) or isinstance(new, dict) else f"{name} was {old}, now {new}"
        for name, (old, new) in pairs.items()
        if old != new
    ]


def write_state(path: Path, state: object) -> None:
    """Tensors, numbers and text, in any nesting of lists and dictionaries."""
    torch.save(state, content := io.BytesIO())  # straight to a full disk, PyTorch would hide the cause
    write_bytes(path, content.getbuffer())


def read_state(path: Path) -> Any:
    try:
        return torch.load(io.BytesIO(path.read_bytes()), "cpu", weights_only=True)
    except (RuntimeError, EOFError, ValueError, LookupError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged. Delete it, and its work will be done again.") from error


@contextmanager
def locked(folder: Path | None, wait: float = 0) -> Iterator[None]:
    """Keep other runs out of the folder. The system drops the lock of a run that is killed."""

    @rank_zero_only
    def enter(folder: Path) -> None:
        require_own(folder / ".lock", lambda path: path.stat().st_size == 0)  # some versions of filelock empty it
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / ".lock", is_singleton=True)
        try:
            stack.enter_context(lock.acquire(wait))
        except Timeout:
            raise InputError(f"{folder} is in use by another run. Wait for that, or choose another folder.") from None

    with ExitStack() as stack:
        if folder:
            enter(folder)
        yield
