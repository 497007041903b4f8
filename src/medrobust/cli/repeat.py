from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import medrobust as mr
from medrobust.cli import options
from medrobust.cli.output import conclude, show_model


def repeat(
    run: Annotated[Path, Argument(metavar="RUN", help="A finished run's run.json, or its folder.")],
    out: options.Out,
    data: Annotated[Path | None, Option(metavar="PATH", help="Where the data is now, if it has moved.")] = None,
    images: Annotated[Path | None, Option(metavar="DIR", help="Where a label table's images are now.")] = None,
    model: Annotated[list[Path] | None, Option(metavar="PATH", help="Where each model is now, in order.")] = None,
    device: options.Device = "auto",
) -> None:
    """Run a finished train, audit or study again, with the same settings on the same data and models."""
    made = mr.repeat(run, out, data_path=data, images=images, model_paths=model or (), device=device, progress=True)
    for part in made if isinstance(made, tuple) else [made]:
        if isinstance(part, mr.Result):
            conclude(part, out)
        else:
            show_model(out)
