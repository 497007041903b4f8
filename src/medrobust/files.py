"""Writing files so that a killed run never leaves half of one, and two runs never write to one folder."""

import io
import json
import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from medrobust.errors import InputError
from medrobust.ranks import on_first


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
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
    with replacing(path) as scratch, scratch.open("wb") as file:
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

    @on_first
    def enter(folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, not a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / ".lock", is_singleton=True)
        try:
            stack.enter_context(lock.acquire(wait))
        except Timeout:
            raise InputError(f"{folder} is in use by another run. Wait for that, or choose another folder.") from None
        for scratch in folder.glob(f".*.{'[0-9a-f]' * 8}.part") if lock.lock_counter == 1 else ():
            scratch.unlink()  # left by a run that was killed

    with ExitStack() as stack:
        if folder:
            enter(folder)
        yield
