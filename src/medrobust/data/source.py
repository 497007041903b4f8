"""What a kind of data source hands to the loader."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from medrobust.data.digests import digest
from medrobust.errors import InputError

Original = Path | NDArray[Any]

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True)
class TableOptions:
    images: str | Path | None = None
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None


@dataclass
class Source:
    rows: pd.DataFrame
    """Text columns `image`, `label`, `group` and `split`. The last two are empty where the data does not say."""
    originals: Callable[[], Iterator[Original]]
    """Each row's file or pixels, in order."""
    stamp: str
    """Changes whenever an original does."""
    native_size: int | None = None
    classes: list[str] | None = None
    positive: str | None = None
    warnings: list[str] = field(default_factory=list)
    synthetic: bool = False
    columns: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Every column of a label table, for the same rows."""
    options: dict[str, str] = field(default_factory=dict)
    """How it was opened, for run.json."""


def stamp_files(paths: Sequence[Path]) -> str:
    def describe(path: Path) -> tuple[object, ...]:
        try:
            status = path.stat()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}.") from error
        # The change time catches a replaced file whose size and modification time were kept.
        return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return digest(ascii([describe(path) for path in paths]).encode())
