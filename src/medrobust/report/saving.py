"""The files that an audit or a study leaves."""

from pathlib import Path

from medrobust.evaluation.results import Results
from medrobust.files import write_json, write_text
from medrobust.report.page import render
from medrobust.report.tables import csv_text


def save_results(results: Results, folder: Path) -> Path:
    write_text(folder / "results.csv", csv_text(results.summary))
    write_text(folder / "images.csv", csv_text(results.images))
    if not results.training.empty:
        write_text(folder / "training.csv", csv_text(results.training))
    write_json(folder / "run.json", results.run)
    write_text(folder / "report.html", render(results))
    return folder / "report.html"
