from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import medrobust as mr
from medrobust.cli import options
from medrobust.cli.groups import with_options


@with_options({"Computing": options.DEVICE})
def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model.safetensors file written by medrobust.")],
    images: Annotated[list[Path], Argument(metavar="IMAGE", help="One or more PNG, JPEG, TIFF, BMP or DICOM files.")],
    **given: Any,
) -> None:
    """Classify images. Prints CSV: the prediction and each class's probability."""
    from medrobust.devices import choose_device
    from medrobust.report.tables import csv_text

    table = mr.predict(mr.load_model(model).to(choose_device(given["device"])), images)
    print(csv_text(table, float_format="%.4f"), end="")
