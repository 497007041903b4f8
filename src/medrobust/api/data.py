"""Opening and checking data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from medrobust.api.arguments import class_name, each, require_dataset
from medrobust.data import loading
from medrobust.data.dataset import Dataset
from medrobust.data.options import SourceOptions, Window
from medrobust.errors import require_choice
from medrobust.progress import Progress
from medrobust.report.contact_sheet import write_contact_sheet
from medrobust.report.inventory import inventory
from medrobust.training.recipe import PRESETS


def load_dataset(
    path: str | Path,
    *,
    size: int | None = None,
    channels: int | None = None,
    positive: str | int | None = None,
    images: str | Path | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    sheet: str | None = None,
    where: str | Sequence[str] | None = None,
    map: str | Sequence[str] | Mapping[Any, str] | None = None,
    uncertain: str | None = None,
    window: str | Sequence[float] | None = None,
    dataset: str | None = None,
    preset: str = "default",
    skip_bad: bool = False,
    progress: bool | None = None,
    warn: bool = True,
) -> Dataset:
    """Open class folders, a label table, a .npz file or a MedMNIST set by name. Images are decoded once, into a cache.

    `size` defaults to a .npz file's own, and otherwise to 224. `positive` names the disease. docs/data.md has the rest.
    """
    given = dict(locals(), path=str(path))
    del given["progress"], given["warn"]
    require_choice("preset", preset, PRESETS)
    rules = [f"{raw}={name}" for raw, name in map.items()] if isinstance(map, Mapping) else each(map)
    columns = image_column, label_column, group_column
    options = SourceOptions(images, *columns, sheet, each(where), tuple(rules), uncertain, dataset, preset == "thesis")
    data = loading.load(
        Path(path),
        options,
        size=size,
        channels=channels,
        window=None if window is None else Window.read(window),
        positive=class_name(positive),
        skip_bad=skip_bad,
        progress=Progress(progress, warns=warn),
    )
    paths = {name: Path(given[name]).absolute() for name in ("path", "images") if given[name]}
    # What is not a file is the name of a data set.
    return replace(data, opened=given | {name: path for name, path in paths.items() if path.exists()} | {"map": rules})


def check(data: Dataset, out: str | Path | None = None) -> dict[str, Any]:
    """The counts, groups, splits and problems of a data set. With `out`, it draws contact-sheet.png there."""
    if out is not None:
        write_contact_sheet(require_dataset(data), Path(out) / "contact-sheet.png")
    return inventory(require_dataset(data))
