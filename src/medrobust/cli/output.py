"""What an audit or a study prints when it is done."""

from pathlib import Path

import typer

import medrobust as mr


def conclude(result: "mr.Result", out: Path) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from medrobust.report import smoothing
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
    if not result.smoothing.empty:
        show(smoothing.caption(result), smoothing.table(result))
    for caution in summary.cautions() + summary.proof_notes():
        console.print(caution, style="yellow")
    console.print(summary.limits)
    console.print(f"Report: {out / 'report.html'}", soft_wrap=True)
    if result.inconclusive:
        raise typer.Exit(1)
