"""The files that an audit or a study leaves."""

import re
from pathlib import Path

import pandas as pd
from PIL import Image

from medrobust.evaluation.results import TABLES, Results
from medrobust.files import replacing, write_json, write_text
from medrobust.report.page import render
from medrobust.report.tables import csv_text


def save_results(results: Results, folder: Path) -> Path:
    tables = {name: getattr(results, name) for name in TABLES}
    tables["results"], tables["adversarial"] = tables.pop("summary"), _save_images(results.adversarial, folder)
    for name, table in tables.items():
        if table.empty:
            (folder / f"{name}.csv").unlink(missing_ok=True)  # an earlier audit's would pass for this one's
        else:
            write_text(folder / f"{name}.csv", csv_text(table))
    write_json(folder / "run.json", results.run)
    write_text(folder / "report.html", render(results))
    return folder / "report.html"


def _save_images(table: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Numbered, since an image's own name may name a patient or lead out of the folder."""
    for earlier in folder.glob("adversarial/*.png"):
        if re.fullmatch(r"attacked-\d+", earlier.stem):
            earlier.unlink()
    if table.empty:
        return table
    files = [f"adversarial/attacked-{number:05}.png" for number in range(len(table))]
    for file, pixels in zip(files, table.pixels, strict=True):
        with replacing(folder / file) as scratch:
            Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(scratch, "PNG")
    return table.drop(columns="pixels").assign(file=files)
