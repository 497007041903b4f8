"""The files that an audit or a study leaves."""

from pathlib import Path

from medrobust.evaluation.results import Results
from medrobust.files import write_json, write_text
from medrobust.report.page import render
from medrobust.report.tables import csv_text


def save_results(results: Results, folder: Path) -> Path:
    write_text(folder / "results.csv", csv_text(results.summary))
    write_text(folder / "images.csv", csv_text(results.images))
    for name, table in (("training.csv", results.training), ("smoothing.csv", results.smoothing)):
        if not table.empty:
            write_text(folder / name, csv_text(table))
    write_json(folder / "run.json", results.run)
    write_text(folder / "report.html", render(results))
    return folder / "report.html"
