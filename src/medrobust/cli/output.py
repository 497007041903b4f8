"""What an audit or a study prints when it is done."""

from pathlib import Path

import typer

import medrobust as mr


def conclude(result: "mr.Result", out: Path) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from medrobust.report.summary import Summary

    summary = Summary(result)
    console = Console(highlight=False, markup=False, emoji=False)
    header, *rows = summary.headline_table()
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, name in enumerate(header):
        table.add_column(name, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(f"\n{summary.headline_caption}", table)
    for caution in summary.cautions():
        console.print(caution, style="yellow")
    console.print("Attacked figures are upper limits: a stronger attack may lower them.")
    console.print(f"Report: {out / 'report.html'}", soft_wrap=True)
    if result.inconclusive:
        raise typer.Exit(1)
