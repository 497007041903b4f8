"""What the commands print."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

import medrobust as mr

if TYPE_CHECKING:
    from rich.console import Console


def console() -> "Console":
    from rich.console import Console

    from medrobust import parallel

    return Console(highlight=False, markup=False, emoji=False, quiet=parallel.rank() > 0)


def show_model(out: Path) -> None:
    console().print(f"Model: {out / 'model.safetensors'}", soft_wrap=True)


def show_table(caption: str, cells: list[list[str]]) -> None:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for number, name in enumerate(cells[0]):
        table.add_column(name, justify="right" if number else "left", overflow="fold")
    for row in cells[1:]:
        table.add_row(*row)
    console().print(f"\n{caption}", table)


def conclude(result: "mr.Result", out: Path) -> None:
    from medrobust import parallel
    from medrobust.report import clinical, smoothing
    from medrobust.report.narrative import Narrative

    summary = Narrative(result)
    for sentence in clinical.hardening_sentences(summary):
        console().print(f"\n{sentence}", style="bold")
    show_table(summary.headline_caption, summary.headline_table())
    if result.run["kind"] == "audit" and (harms := clinical.harm_table(summary, narrow=True)):
        show_table(
            f"Of 100 patients with {result.run['positive']}, and without. {clinical.threshold_sentence(summary)}", harms
        )
    if differences := clinical.comparison_table(summary):
        show_table(clinical.comparison_caption(summary), differences)
    if not result.smoothing.empty:
        show_table(smoothing.caption(summary), smoothing.table(summary))
    for caution in summary.audit_notes() + summary.proof_notes() + summary.cautions():
        console().print(caution, style="yellow")
    console().print(summary.limits)
    for met, line in clinical.requirement_lines(summary):
        console().print(line, style="bold green" if met else "bold red")
    console().print(f"Report: {out / 'report.html'}", soft_wrap=True)
    if not result.passed and parallel.rank() == 0:  # torchrun would stop the first process before it has printed
        raise typer.Exit(1)
