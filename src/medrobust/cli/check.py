import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import medrobust as mr
from medrobust.cli import inputs, options
from medrobust.cli.output import console, show_table


@options.with_groups(options.DATA)
def check(
    data: options.Data,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Where the contact sheet goes.")] = Path("runs/check"),
    preset: options.Preset = "default",
    **shared: Any,
) -> None:
    """Count a data set, list all of its problems, and draw what a model will see."""
    dataset = inputs.dataset_for(inputs.all_options(locals()), skip_bad=True, warn=False)
    found = mr.check(dataset, out)
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        _print(dataset, found)
        console().print(f"Contact sheet: {out / 'contact-sheet.png'}", soft_wrap=True)
    if found["problems"] and not shared["skip_bad"]:
        from medrobust.errors import listing

        advice = "The counts leave them out. Fix them, or go on without them with --skip-bad."
        typer.echo(
            listing(f"Error: {data} has problems. {advice}", found["problems"], len(found["problems"])), err=True
        )
        raise typer.Exit(2)


def _print(data: "mr.Dataset", found: dict[str, Any]) -> None:
    from medrobust.report.inventory import columns_taken

    rows, splits = data.rows, list(found["splits"])
    groups = f"{found['groups']:,} patients or lesions" if found["groups"] else "no patients or lesions named"
    cells = [
        [name + " (positive)" * (name == data.positive), f"{count:,}"]
        + [f"{(rows.label.eq(name) & rows.split.eq(split)).sum():,}" for split in splits]
        for name, count in found["classes"].items()
    ]
    kind = "colour" if data.channels == 3 else "grey"
    show_table(
        f"{data.name}: {len(data):,} images, {kind}, at {data.size} px; {groups}.",
        [["Class", "Images", *splits], *cells],
    )
    if missing := [split for split in ("val", "test") if split not in splits]:
        console().print(f"Training will draw its own {' and '.join(missing)} split, keeping groups together.")
    if found["columns"]:
        console().print(columns_taken(data), soft_wrap=True)
    for note in found["notes"]:
        console().print(note, soft_wrap=True)
    for warning in found["warnings"]:
        if not warning.startswith("Skipped: "):
            console().print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    if found["problems"]:
        console().print(f"{len(found['problems'])} images or rows cannot be used.", style="yellow")
