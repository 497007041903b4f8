"""The folder of an audit or a study. Finished results there are never overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from medrobust.errors import InputError
from medrobust.evaluation.provenance import FORMAT_VERSION
from medrobust.evaluation.results import TABLES, Results
from medrobust.files import locked, read_json, replacing, write_json, write_text
from medrobust.ranks import on_first
from medrobust.report.tables import csv_text
from medrobust.runs.call import differences

_RUN, _REPORT, _IMAGES = "run.json", "report.html", "adversarial"
_TABLE_FILES = {name: f"{'results' if name == 'summary' else name}.csv" for name in TABLES}


@contextmanager
def claimed(folder: Path | None, call: dict[str, Any], *, replace: bool) -> Iterator[None]:
    """Keep other runs out. Refuses a folder that holds the results of another call, unless told to `replace` them."""
    with locked(folder):
        if folder and not replace:
            _require_same_call(folder, call)
        yield


def read_run(path: Path) -> dict[str, Any]:
    run = read_json(path)
    if not isinstance(run, dict) or not isinstance(run.get("format_version"), int):
        raise InputError(f"{path} was not written by medrobust.")
    if run["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer medrobust. Upgrade to read it.")
    return run


@on_first
def _require_same_call(folder: Path, call: dict[str, Any]) -> None:
    # With no call on record there is no telling, so those results are just set aside.
    before = (folder / _RUN).exists() and read_run(folder / _RUN).get("call")
    if before and (changes := differences(before, call)):
        raise InputError(
            f"{folder} holds a finished run with other settings ({'; '.join(changes)}). Choose another folder, "
            f"or give --replace, which moves those results to {folder / 'earlier'}."
        )


@on_first
def save_results(results: Results, folder: Path) -> Path:
    """Any other results there are moved to earlier/N. run.json is written last, and marks the set as whole."""
    tables = {name: getattr(results, name) for name in TABLES}
    # Numbered, since an image's own name may name a patient or lead out of the folder.
    pictures = {
        f"{_IMAGES}/attacked-{number:05}.png": pixels
        for number, pixels in enumerate(results.adversarial.get("pixels", pd.Series()))
    }
    tables["adversarial"] = results.adversarial.drop(columns="pixels", errors="ignore").assign(file=list(pictures))
    texts = {_TABLE_FILES[name]: csv_text(table) for name, table in tables.items() if not table.empty}
    with locked(folder):
        if not _holds(folder, results.run, texts, list(pictures)):
            from medrobust.report.page import render

            page = render(results)
            _set_aside(folder)
            for name, pixels in pictures.items():
                with replacing(folder / name) as scratch:
                    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(scratch, "PNG")
            for name, text in (texts | {_REPORT: page}).items():
                write_text(folder / name, text)
            write_json(folder / _RUN, results.run)
    return folder / _REPORT


def _holds(folder: Path, run: dict[str, Any], texts: dict[str, str], pictures: list[str]) -> bool:
    with suppress(FileNotFoundError, InputError):
        before = read_run(folder / _RUN).get("call", {})
        return (
            not differences(before, run["call"])
            and not differences(run["call"], before)
            and all((folder / name).exists() for name in (_REPORT, *pictures))
            and all((folder / n).read_bytes() == text.encode(errors="backslashreplace") for n, text in texts.items())
        )
    return False


def _set_aside(folder: Path) -> None:
    files = [folder / name for name in (_RUN, _REPORT, *_TABLE_FILES.values()) if (folder / name).exists()]
    files += folder.glob(f"{_IMAGES}/attacked-*.png")
    aside = next(path for number in count(1) if not (path := folder / "earlier" / str(number)).exists())
    for file in files:
        (target := aside / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        file.rename(target)
