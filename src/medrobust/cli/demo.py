from pathlib import Path

import medrobust as mr
from medrobust.cli import options
from medrobust.cli.output import conclude


def demo(out: options.Out = Path("runs/demo"), device: options.Device = "auto") -> None:
    """Run a whole study on synthetic images. It needs no download."""
    conclude(mr.demo(out, device=device, progress=True), out)
