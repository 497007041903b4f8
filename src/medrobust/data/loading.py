"""From a path to a Dataset."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd

from medrobust.data.cache import Store, open_store
from medrobust.data.classes import find_positive, ordered
from medrobust.data.dataset import Dataset
from medrobust.data.folders import read_folders
from medrobust.data.leaks import remove_leaks
from medrobust.data.npz import read_npz
from medrobust.data.source import Source, TableOptions
from medrobust.data.table import read_table
from medrobust.errors import InputError
from medrobust.progress import Progress

# Each returns None for a path that is not of its kind.
SOURCES: list[Callable[[Path, TableOptions], Source | None]] = [read_npz, read_table, read_folders]

DEFAULT_SIZE = 224
SIZES = range(4, 4097)


def load(
    path: Path,
    options: TableOptions,
    *,
    size: int | None,
    channels: int | None,
    positive: str | None,
    progress: Progress,
) -> Dataset:
    if size is not None and size not in SIZES:
        raise InputError(f"The size must be between {SIZES[0]} and {SIZES[-1]} pixels, not {size}.")
    if channels not in (None, 1, 3):
        raise InputError(f"Images have 1 or 3 channels, not {channels}.")
    source = _read_source(path, options)
    classes = source.classes or ordered(source.rows.label)
    positive = find_positive(classes, source.positive if positive is None else positive)
    store = open_store(source, size or source.native_size or DEFAULT_SIZE, grey=channels == 1, progress=progress)
    rows, warnings = remove_leaks(_with_digests(source.rows.assign(slot=range(len(source.rows))), store))
    if rows.empty:
        raise InputError(f"{path} has no usable images. {' '.join(warnings)}")
    warnings = [*source.warnings, *warnings, *_absent_classes(rows, classes)]
    for warning in warnings:
        progress.warn(warning)
    channels = channels or (3 if store.has_colour else 1)
    name = path.resolve().name
    return Dataset(name, rows, tuple(classes), positive, channels, size is not None, tuple(warnings), store, source)


def prepared_as(data: Dataset, size: int, channels: int, progress: Progress) -> Dataset:
    """The same rows, made anew from the originals if the size differs or colour has to go."""
    if size != data.size or channels != data.channels:
        store = open_store(data.source, size, grey=channels == 1, progress=progress)
        return replace(data, rows=_with_digests(data.rows, store), store=store, channels=channels)
    return data


def _read_source(path: Path, options: TableOptions) -> Source:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    for read in SOURCES:
        if source := read(path, options):
            if read is not read_table and options != TableOptions():
                raise InputError(f"{path} is not a label table, so --images and the column options do not apply.")
            if source.rows.empty:
                raise InputError(f"{path} holds no images.")
            given = {name: str(value) for name, value in asdict(options).items() if value is not None}
            return replace(source, options={"path": str(path), **given})
    advice = "Unpack it first." if path.suffix == ".zip" else "Give a .npz file, a .csv label table or a folder."
    raise InputError(f"{path} is not a data set that medrobust reads. {advice}")


def _with_digests(rows: pd.DataFrame, store: Store) -> pd.DataFrame:
    index = store.index[rows.slot.to_numpy()]
    return rows.assign(original=index["original"].astype(str), picture=index["picture"].astype(str))


def _absent_classes(rows: pd.DataFrame, classes: list[str]) -> list[str]:
    return [
        f"The {split!s} split has no images of class {name!r}."
        for split, labels in rows.groupby("split").label
        for name in ordered(set(classes) - set(labels))
        if split
    ]
