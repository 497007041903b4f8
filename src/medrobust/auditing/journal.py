"""An audit's records on disk. A resumed audit asks for the same blocks, and is handed the records that were written."""

import shutil
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from medrobust import parallel
from medrobust.auditing.config import AuditConfig
from medrobust.auditing.inputs.audited_model import AuditedModel
from medrobust.auditing.state import RECORD_PARTS, Array, AuditState, Record
from medrobust.data.digests import digest
from medrobust.errors import InputError
from medrobust.files import read_state, write_state
from medrobust.version import __version__

_FORMAT = 2


class JournalEntry(NamedTuple):
    record: Record
    rows: Array
    seconds: float


class Journal:
    def __init__(self, out: Path | None, models: list[AuditedModel], config: AuditConfig) -> None:
        """Its folder is named after all that the results depend on. A model with no fingerprint gets none."""
        self._folder, self.replayed_seconds = None, 0.0
        if out or parallel.world_size() > 1:
            facts = ascii([__version__, _FORMAT, config.describe(), [model.identity for model in models]])
            parallel.require_same("models, images or settings", facts)
            if out and (fingerprints := _fingerprints(models)):
                self._folder = out / "progress" / digest((facts + fingerprints).encode())[:16]
        self._is_replaying = self._folder is not None

    def replay(self, number: int, rows: Array) -> JournalEntry | None:
        """A block's entry, if it and all those before it were written."""
        if self._is_replaying and (entry := self._read(number, rows)):
            self.replayed_seconds += entry.seconds
            return entry
        self._is_replaying = False
        return None

    @parallel.rank_zero_only
    def write(self, first_number: int, entries: list[JournalEntry]) -> None:
        if self._folder:
            for number, entry in enumerate(entries, first_number):
                write_state(self._folder / f"{number:08}.pt", entry)

    @parallel.rank_zero_only
    def close(self, state: AuditState) -> None:
        """Replace the entries by the state that they led to."""
        if self._folder:
            vars(saved := copy(state)).update(eval_set=None, witnesses=[])
            write_state(path := self._folder / "outcome.pt", saved)
            path.replace(self._folder.with_suffix(".pt"))
            shutil.rmtree(self._folder)

    @parallel.rank_zero_only
    def final_state(self) -> AuditState | None:
        """What `close` was given, less its `eval_set`, if the audit has been finished before."""
        if not self._folder or not (path := self._folder.with_suffix(".pt")).exists():
            return None
        shutil.rmtree(self._folder, ignore_errors=True)  # if the audit was killed at its very end
        return cast(AuditState, _load(path))

    @parallel.rank_zero_only
    def _read(self, number: int, rows: Array) -> JournalEntry | None:
        assert self._folder
        with suppress(FileNotFoundError, InputError):
            entry: JournalEntry = _load(self._folder / f"{number:08}.pt")
            if np.array_equal(entry.rows, rows):  # another kind of device has other blocks
                return entry
        for later in self._folder.glob("*"):  # they may rest on the one that is missing
            if later.name >= f"{number:08}" or later.suffix == ".part":
                later.unlink()
        return None


@parallel.rank_zero_only  # a model may hold its process's own number or device
def _fingerprints(models: list[AuditedModel]) -> str | None:
    known = [model.fingerprint for model in models if isinstance(model.fingerprint, str)]
    return "".join(known) if len(known) == len(models) else None


def _load(path: Path) -> Any:
    """Only records and NumPy's arrays are let through, so a file cannot run code."""
    array, scalar = np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]
    numpy = [array, scalar, bytes, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in np.typecodes["All"])]
    with torch.serialization.safe_globals([JournalEntry, Record, AuditState, *RECORD_PARTS, *numpy]):
        return read_state(path)
