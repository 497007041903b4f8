from pathlib import Path
from typing import Any

import medrobust as mr
from medrobust.cli import options
from medrobust.cli.groups import option, with_options
from medrobust.cli.output import conclude

_OUT = {"out": option(Path, "DIR", "The folder to write to.", Path("runs/demo"))}


@with_options({"Results": _OUT, "Computing": options.DEVICE})
def demo(**given: Any) -> None:
    """Run a whole study on synthetic images. It needs no download."""
    conclude(mr.demo(progress=True, **given), given["out"])
