from pathlib import Path
from typing import Annotated

from typer import Argument

import medrobust as mr
from medrobust.cli import options


def predict(
    model: options.Model,
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="PNG, JPEG, TIFF, BMP or DICOM files.")],
    device: options.Device = "auto",
) -> None:
    """Classify images. Prints CSV: the prediction and each class's probability."""
    from medrobust.devices import choose_device
    from medrobust.report.tables import csv_text

    table = mr.predict(mr.load_model(model).to(choose_device(device)), images)
    print(csv_text(table, float_format="%.4f"), end="")
