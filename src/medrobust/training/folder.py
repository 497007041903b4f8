"""A training run's folder: its settings, its checkpoint while it runs, and its model once it is done."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from medrobust.errors import InputError
from medrobust.files import read_json, read_state, write_json, write_state
from medrobust.models.classifier import Classifier, load_classifier
from medrobust.ranks import on_first

FORMAT_VERSION = 1


class RunFolder:
    """Leaving its `with` block waits for the checkpoint that is being written, so Ctrl-C does not lose it."""

    def __init__(self, path: Path, settings: dict[str, Any], call: object = None) -> None:
        """Refuses a folder that holds work done with other settings."""
        self.path, self._model_path = path, path / "model.safetensors"
        self._log_path, self._checkpoint_path = path / "training.json", path / "checkpoint.pt"
        self._log = {"format_version": FORMAT_VERSION, "settings": json.loads(json.dumps(settings)), "call": call}
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._require_same_settings()

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *error: object) -> None:
        self._writer.shutdown()

    @on_first
    def _require_same_settings(self) -> None:
        if not self._model_path.exists() and not self._checkpoint_path.exists():
            return
        log = read_json(self._log_path) if self._log_path.exists() else None
        if not isinstance(log, dict) or not isinstance(log.get("settings"), dict):
            raise InputError(f"{self.path} already holds a model from another run. Choose another folder.")
        if log.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{self._log_path} was written by a newer medrobust. Upgrade to read it.")
        before, now = log["settings"], self._log["settings"]
        if changes := "; ".join(f"{k} was {before.get(k)}, now {now[k]}" for k in now if before.get(k) != now[k]):
            raise InputError(f"{self.path} holds a run with other settings ({changes}). Choose another folder.")
        self._log = log

    @on_first
    def finished(self) -> tuple[Classifier, dict[str, Any]] | None:
        if not self._model_path.exists() or "outcome" not in self._log:
            return None
        self._checkpoint_path.unlink(missing_ok=True)  # if the run was killed at its very end
        return load_classifier(self._model_path), self._log["outcome"]

    @on_first
    def resume(self) -> dict[str, Any] | None:
        """The last checkpoint, if there is one. From here on the folder belongs to these settings."""
        write_json(self._log_path, self._log)
        return read_state(self._checkpoint_path) if self._checkpoint_path.exists() else None

    @on_first
    def checkpoint(self, state: dict[str, Any]) -> None:
        """Written while the next epoch runs, so `state` must be a `snapshot`."""
        self._wait()
        self._writing = self._writer.submit(write_state, self._checkpoint_path, state)

    @on_first
    def keep_last_good(self, model: Classifier) -> Path:
        model.save(path := self.path / "last-good.safetensors")
        return path

    @on_first
    def finish(self, model: Classifier, outcome: dict[str, Any]) -> None:
        self._wait()
        model.save(self._model_path)
        write_json(self._log_path, self._log | {"outcome": outcome})
        self._checkpoint_path.unlink(missing_ok=True)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def snapshot(state: Any) -> Any:
    """A copy on the CPU of nested dictionaries of tensors."""
    if isinstance(state, dict):
        return {key: snapshot(value) for key, value in state.items()}
    return state.detach().to("cpu", copy=True) if isinstance(state, Tensor) else state
