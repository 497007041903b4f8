"""What an audit or a study prints when it is done."""

from pathlib import Path

import typer

import medrobust as mr


def conclude(result: "mr.Result", out: Path) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from medrobust.report import clinical, smoothing
    from medrobust.report.summary import Summary

    summary = Summary(result)
    console = Console(highlight=False, markup=False, emoji=False)

    def show(caption: str, cells: list[list[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for number, name in enumerate(cells[0]):
            table.add_column(name, justify="right" if number else "left", overflow="fold")
        for row in cells[1:]:
            table.add_row(*row)
        console.print(f"\n{caption}", table)

    show(summary.headline_caption, summary.headline_table())
    if result.run["kind"] == "audit" and (harms := clinical.harm_table(summary)):
        show(
            f"Of 100 patients with {result.run['positive']}, and without. {clinical.threshold_sentence(summary)}", harms
        )
    if differences := clinical.comparison_table(summary):
        show("On the same patients, in points, with paired 95% intervals.", differences)
    if not result.smoothing.empty:
        show(smoothing.caption(result), smoothing.table(result))
    for caution in summary.audit_notes() + summary.proof_notes() + summary.cautions():
        console.print(caution, style="yellow")
    console.print(summary.limits)
    for met, line in clinical.requirement_lines(summary):
        console.print(line, style="bold green" if met else "bold red")
    console.print(f"Report: {out / 'report.html'}", soft_wrap=True)
    if not result.passed:
        raise typer.Exit(1)
