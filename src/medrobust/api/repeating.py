"""Making a finished run again, from its record."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from medrobust.api.arguments import Device
from medrobust.api.auditing import audit
from medrobust.api.data import reopen_dataset
from medrobust.api.models import load_model
from medrobust.api.studies import study
from medrobust.api.training import harden, train
from medrobust.errors import InputError
from medrobust.models.classifier import Classifier
from medrobust.models.importing.state_dicts import AmbiguousError
from medrobust.models.preprocessing import Preprocessed
from medrobust.models.storage.identity import model_digest
from medrobust.progress import Progress
from medrobust.runs.call import NOT_SETTINGS, OPENED, describe_call, differences, is_input
from medrobust.runs.folder import read_run
from medrobust.threats import Threat
from medrobust.training.methods import options_lacking
from medrobust.training.recipe import Choices

_FUNCTIONS: dict[str, Callable[..., Any]] = {"audit": audit, "harden": harden, "study": study, "train": train}
_LOADING = ("arch", "size", "weights", "transform_input")


def repeat(
    run: str | Path,
    out: str | Path | None = None,
    *,
    data_path: str | Path | None = None,
    images: str | Path | None = None,
    model_paths: Sequence[str | Path] = (),
    device: Device = None,
    progress: bool | None = None,
    **inputs: Any,
) -> Any:
    """Make the call that wrote a run.json, or `train`'s training.json, again. Returns what that call returns.

    The paths say where files have moved to. What never was a file, such as a model in memory, goes in by its name in
    that call. Every input must be what it was then.
    """
    path, reporter = _record_in(Path(run)), Progress(progress)
    if out and Path(out).resolve() == path.resolve().parent:
        raise InputError(f"{out} is the folder of the run itself. Choose another.")
    if not isinstance(call := read_run(path).get("call"), dict):
        raise InputError(f"{path} does not record the call that made it. Run that command again.")
    moved = {name: str(place) for name, place in (("path", data_path), ("images", images)) if place}
    try:
        function, recorded = _FUNCTIONS[call["function"]], call["arguments"]
        allowed = set(inspect.signature(function).parameters).difference(NOT_SETTINGS, ["choices"])
        if unknown := set(recorded) - allowed - set(Choices.__annotations__ if function is not audit else ()):
            raise KeyError(*unknown)
        inspect.signature(function).bind(**recorded)
        places, arguments = iter(model_paths), dict(inputs)
        for name in (name for name in recorded if name not in inputs):
            arguments[name] = _opened(name, recorded[name], moved, places, progress)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged, or from a newer medrobust: cannot use {error}.") from error
    if changes := differences(call, describe_call(call["function"], arguments)):
        raise InputError(f"This would not repeat {path}: {'; '.join(changes)}.")

    outcome = function(**_in_effect(function, arguments), out=out, device=device, progress=progress)
    name = "model.safetensors" if function is train else "images.csv"
    if out and (before := path.with_name(name)).exists() and (after := Path(out) / name).exists():
        if before.read_bytes() == after.read_bytes():
            reporter.say(f"{name} is the same as before.")
        else:
            reporter.warn(f"{name} differs from before. A GPU, other versions or a budget in seconds can do that.")
    return outcome


def _record_in(path: Path) -> Path:
    found = next((file for file in (path / "run.json", path / "training.json", path) if file.is_file()), None)
    if found is None:
        raise InputError(f"{path} {'holds no run.json or training.json' if path.is_dir() else 'does not exist'}.")
    return found


def _opened(name: str, value: Any, moved: dict[str, Any], places: Iterator[str | Path], progress: bool | None) -> Any:
    if not is_input(value):
        if isinstance(value, dict):
            return {key: _opened(name, item, moved, places, progress) for key, item in value.items()}
        return Threat(*value) if name == "threat" and value else value
    how: dict[str, Any] = dict(value["opened"] or {})
    if value["input"] == "model" and (place := next(places, None) or how.get("path")):
        return _model(place, how, value["digest"])
    if how:
        return reopen_dataset(how | moved, progress)
    raise InputError(f"The run's {name} did not come from a file. Give it again, as mr.repeat(run, {name}=...).")


def _model(path: str | Path, how: dict[str, Any], digest: str) -> nn.Module:
    try:
        model = load_model(path, **{name: how[name] for name in _LOADING if name in how})
    except AmbiguousError as question:
        # The run was not asked this, and its digest says what it took.
        for answer in question.answers:
            with suppress(AmbiguousError):
                if model_digest(model := _model(path, how | {question.option: answer}, digest)) == digest:
                    return model
        raise
    if "file_digest" in how and OPENED[model].get("file_digest") != how["file_digest"]:
        raise InputError(f"{path} is not the file that the run was made with. Give that one with --model.")
    return Preprocessed(model, tuple(how["normalise"]), bgr=how["bgr"]) if "normalise" in how else model


def _in_effect(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """A record may hold options that played no part in its run, and that a new call would refuse."""
    if function is audit:
        return arguments
    if function is study:
        methods = {name: _without(own, options_lacking([name], own)) for name, own in arguments["methods"].items()}
        return _without(arguments, options_lacking(methods, arguments)) | {"methods": methods}
    start = arguments.get("start", arguments.get("model"))
    unused = "classes" if start is None or isinstance(start, Classifier) else "arch"
    return _without(arguments, [unused, *options_lacking([arguments["method"]], arguments)])


def _without(options: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return options | {name: None for name in names if name in options}
