"""A training run's folder: its settings, its checkpoint while it runs, and its model once it is done."""

import json
import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from medrobust.errors import InputError
from medrobust.files import read_json, replacing, write_json
from medrobust.models.classifier import Classifier, load_classifier

FORMAT_VERSION = 1
_WRITER = ThreadPoolExecutor(1)  # Python waits for it at exit, so Ctrl-C does not cut a checkpoint short


class RunFolder:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        """Refuses a folder that holds work done with other settings."""
        self.model_path = path / "model.safetensors"
        self._log_path = path / "training.json"
        self._checkpoint_path = path / "checkpoint.pt"
        self._log = {"format_version": FORMAT_VERSION, "settings": json.loads(json.dumps(settings))}
        self._writing: Future[None] | None = None
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, not a folder.")
        if self.model_path.exists() or self._checkpoint_path.exists():
            self._require_same_settings(path)

    def _require_same_settings(self, path: Path) -> None:
        log = read_json(self._log_path) if self._log_path.exists() else None
        if not isinstance(log, dict) or not isinstance(log.get("settings"), dict):
            raise InputError(f"{path} already holds a model from another run. Choose another folder.")
        if log.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{self._log_path} was written by a newer medrobust. Upgrade to read it.")
        before, now = log["settings"], self._log["settings"]
        changes = [f"{key} was {before.get(key)}, now {now[key]}" for key in now if before.get(key) != now[key]]
        if changes:
            raise InputError(f"{path} holds a run with other settings ({'; '.join(changes)}). Choose another folder.")
        self._log = log

    def finished(self) -> tuple[Classifier, dict[str, Any]] | None:
        if self.model_path.exists() and "outcome" in self._log:
            return load_classifier(self.model_path), self._log["outcome"]
        return None

    def resume(self) -> dict[str, Any] | None:
        """The last checkpoint, if there is one. From here on the folder belongs to these settings."""
        _WRITER.submit(write_json, self._log_path, self._log).result()  # after any checkpoint still being written
        if not self._checkpoint_path.exists():
            return None
        try:
            return torch.load(self._checkpoint_path, "cpu", weights_only=True)  # type: ignore[no-any-return]
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise InputError(f"{self._checkpoint_path} is damaged. Delete it to train from the start.") from error

    def checkpoint(self, state: dict[str, Any]) -> None:
        """Written while the next epoch runs, so `state` must be a `snapshot`."""

        def write() -> None:
            with replacing(self._checkpoint_path) as scratch, scratch.open("wb") as file:
                torch.save(state, file)

        self._wait()
        self._writing = _WRITER.submit(write)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def finish(self, model: Classifier, outcome: dict[str, Any]) -> None:
        self._wait()
        model.save(self.model_path)
        write_json(self._log_path, self._log | {"outcome": outcome})
        self._checkpoint_path.unlink(missing_ok=True)


def snapshot(state: Any) -> Any:
    """A copy on the CPU of nested dictionaries of tensors."""
    if isinstance(state, dict):
        return {key: snapshot(value) for key, value in state.items()}
    return state.detach().to("cpu", copy=True) if isinstance(state, Tensor) else state
