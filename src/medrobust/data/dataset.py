"""Labelled images of one size, read from the cache on demand."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from medrobust.data.cache import Store
from medrobust.data.digests import digest
from medrobust.data.options import Window
from medrobust.data.sources.base import Source
from medrobust.errors import InputError

CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    rows: pd.DataFrame = field(repr=False)
    """`image`, `label`, `group` and `split` as the source gave them; the digests `original` and `picture`;
    `copy`, which copies of one picture share; `unit`, which rows that must stay together share;
    `marked_as_trained`, if the data puts it, its patient or a copy in an earlier split;
    and `slot`, the place in the store."""
    classes: tuple[str, ...]
    positive: str | None
    channels: int
    size_was_chosen: bool = field(repr=False)
    warnings: tuple[str, ...] = field(repr=False)
    skipped: tuple[str, ...] = field(repr=False)
    """What was wrong with each image or row that was skipped."""
    store: Store = field(repr=False)
    source: Source = field(repr=False)
    opened: dict[str, Any] | None = field(default=None, repr=False)
    """What `load_dataset` was given."""
    unseen: bool = field(default=False, repr=False)
    """The user's word that a model with no record has learned from none of it."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.images([row])[0], int(self.labels[row])

    @property
    def size(self) -> int:
        return self.store.size

    @property
    def window(self) -> Window | None:
        return self.store.window

    @property
    def thumbnails(self) -> NDArray[Any]:
        """To recognise each picture's copies by."""
        return np.asarray(self.store.thumbnails[self._slots])

    @cached_property
    def labels(self) -> Tensor:
        return torch.from_numpy(pd.Index(self.classes).get_indexer(pd.Index(self.rows.label)).astype(np.int64))

    @cached_property
    def digest(self) -> str:
        """Changes with any picture, label, group or split."""
        content = self.rows[["picture", "label", "group", "split"]].to_numpy().tolist()
        return digest(ascii((self.classes, self.channels, content)).encode())

    @cached_property
    def _slots(self) -> NDArray[Any]:
        return self.rows.slot.to_numpy()

    def images(self, rows: Sequence[int] | NDArray[Any] | slice = slice(None), device: torch.device = CPU) -> Tensor:
        """Float32 (N, C, H, W) in [0, 1]."""
        return self.store.read(self._slots[rows], self.channels, device)

    def column(self, name: str) -> "pd.Series[str]":
        """A column of the label table, for these rows."""
        columns = self.source.columns
        matches = [number for number, own in enumerate(columns.columns) if own.casefold() == name.casefold()]
        if len(matches) != 1:
            known = f"Its columns are: {', '.join(columns.columns)}." if len(columns) else "It is not a label table."
            raise InputError(f"{self.name} has {len(matches) or 'no'} columns named {name!r}. {known}")
        return columns.iloc[self._slots, matches[0]].reset_index(drop=True)

    def tensors(self) -> tuple[Tensor, Tensor]:
        """All images and labels, in memory."""
        return self.images(), self.labels

    def subset(self, rows: NDArray[Any]) -> "Dataset":
        """The rows picked by a mask or by their numbers."""
        return replace(self, rows=self.rows.iloc[rows].reset_index(drop=True))

    def portable(self) -> "Dataset":
        """To be sent to another machine: with its pictures, but no way back to their files."""
        return replace(self, source=replace(self.source, originals=partial(iter, ())))

    def split(self, name: str) -> "Dataset":
        """The images that the data itself declares as "train", "val" or "test"."""
        return self.subset(self.rows.split.eq(name).to_numpy())
