"""An audit as a sequence of pieces, each of which is done once: by one process, with its own seed, and written down.

A resumed audit makes the same calls, and is handed the results that were written. So neither a kill nor the number
of processes changes what it finds.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from medrobust import parallel
from medrobust.auditing.config import AuditConfig
from medrobust.auditing.inputs.audited_model import AuditedModel
from medrobust.data.digests import digest
from medrobust.devices import derived_seed, seeded
from medrobust.errors import InputError
from medrobust.files import read_state, write_state
from medrobust.parallel import map_over_ranks, rank_zero_only
from medrobust.version import __version__

R = TypeVar("R")


def journal_folder(
    out: Path | None, subject: AuditedModel, surrogate: AuditedModel | None, settings: AuditConfig
) -> Path | None:
    """Named after all that the findings depend on. None for a model that cannot be told from another."""
    if not out and parallel.world_size() == 1:
        return None
    subjects = [subject, surrogate] if surrogate else [subject]
    facts = ascii([__version__, asdict(settings), [each.identity for each in subjects]])
    parallel.require_same("models, images or settings", facts)
    if not out or not (models := _fingerprints(subjects)):
        return None
    return out / "progress" / digest((facts + models).encode())[:16]


@rank_zero_only  # a model may hold its process's own number or device
def _fingerprints(subjects: list[AuditedModel]) -> str | None:
    known = [each.fingerprint for each in subjects if isinstance(each.fingerprint, str)]
    return "".join(known) if len(known) == len(subjects) else None


class Journal:
    """Results are arrays, numbers and text, in any nesting of lists, tuples and dictionaries."""

    def __init__(self, folder: Path | None, seed: int, device: torch.device) -> None:
        self._folder, self._seed, self._device = folder, seed, device
        self._count, self._is_replaying = 0, folder is not None
        self.replayed_seconds = 0.0

    def each(self, work: Callable[[NDArray[Any]], R], blocks: Sequence[NDArray[Any]]) -> Iterator[R]:
        """One piece for each block of rows."""
        first, self._count = self._count, self._count + len(blocks)
        numbers = range(first, self._count)

        def piece(number: int) -> tuple[R, float, NDArray[Any]]:
            started = time.perf_counter()
            with seeded(derived_seed(self._seed, number), self._device):
                return work(rows := blocks[number - first]), time.perf_counter() - started, rows

        while numbers and self._is_replaying:
            if (written := self._read(numbers[0], blocks[numbers[0] - first])) is None:
                self._is_replaying = False
            else:
                numbers, self.replayed_seconds = numbers[1:], self.replayed_seconds + written[1]
                yield written[0]
        for number, entry in zip(numbers, map_over_ranks(piece, numbers), strict=True):
            if self._folder:
                self._write(number, entry)
            yield entry[0]

    @rank_zero_only
    def outcome(self) -> Any:
        """What `close` was given, if the audit has been finished before."""
        if not self._folder or not (path := self._folder.with_suffix(".pt")).exists():
            return None
        shutil.rmtree(self._folder, ignore_errors=True)  # if the audit was killed at its very end
        return _unpacked(read_state(path))

    @rank_zero_only
    def close(self, outcome: object) -> None:
        if self._folder:
            write_state(path := self._folder / "outcome.pt", _packed(outcome))
            path.replace(self._folder.with_suffix(".pt"))
            shutil.rmtree(self._folder)

    @rank_zero_only
    def _read(self, number: int, rows: NDArray[Any]) -> Any:
        assert self._folder
        with suppress(FileNotFoundError, InputError):
            entry = _unpacked(read_state(self._folder / f"{number:08}.pt"))
            if np.array_equal(entry[2], rows):  # another kind of device has other blocks
                return entry
        for later in self._folder.glob("*"):  # they may rest on the one that is missing
            if later.name >= f"{number:08}" or later.suffix == ".part":
                later.unlink()
        return None

    @rank_zero_only
    def _write(self, number: int, entry: object) -> None:
        assert self._folder
        write_state(self._folder / f"{number:08}.pt", _packed(entry))


def _packed(value: Any) -> Any:
    """With no NumPy in it, which a safe load would refuse."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OU":
            return {"text": value.ravel().tolist(), "type": value.dtype.str, "shape": list(value.shape)}
        return torch.from_numpy(value.copy())
    if isinstance(value, dict):
        return {"items": _packed(list(value.items()))}
    if isinstance(value, list | tuple):
        return [_packed(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, list):
        return [_unpacked(item) for item in value]
    if not isinstance(value, dict):
        return value.numpy() if isinstance(value, torch.Tensor) else value
    if "items" in value:
        return dict(_unpacked(value["items"]))
    return np.array(value["text"], value["type"]).reshape(value["shape"])
