"""Keeping a patient, or a picture, on one side of a split."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_RANK = {"": 0, "train": 0, "val": 1, "test": 2}
_LINKS = ("picture", "copy", "group", "patient")


def components(count: int, first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """A number for each of `count` things, shared by those that these pairs link, directly or not."""
    if (first == second).all():
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return csgraph.connected_components(links, directed=False)[1]


def units(rows: pd.DataFrame) -> NDArray[Any]:
    """A number for each row, shared by rows that are linked through a group, a patient or a picture."""
    pairs = []
    for values in (rows[name] for name in _LINKS if name in rows):
        given = np.flatnonzero(values.ne(""))
        _, first, numbers = np.unique(pd.factorize(values)[0][given], return_index=True, return_inverse=True)
        pairs.append((given, given[first][numbers]))
    first, second = map(np.concatenate, zip(*pairs, strict=True))
    return components(len(rows), first, second)


def remove_leaks(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Drop pictures with two labels, and whatever a later split also holds. The test set loses nothing to a leak."""
    warnings = []
    rows = rows.assign(unit=units(rows))
    # Not by `picture`: two different images can become one when made very small.
    conflicting = rows.groupby("copy").label.transform("nunique") > 1
    if conflicting.any():
        warnings.append(f"Left out {_some(rows[conflicting])}: the same picture has two labels.")
        rows = rows[~conflicting]
    rank = rows.split.map(_RANK)
    leaking = rank < rank.groupby(rows.unit).transform("max")
    if leaking.any():
        warnings.append(
            f"Left out {_some(rows[leaking])} from the training side: the same group or picture is held out."
        )
    return rows[~leaking].reset_index(drop=True), warnings


def _some(rows: pd.DataFrame) -> str:
    names = ", ".join(rows.image[:10]) + (", ..." if len(rows) > 10 else "")
    return f"{len(rows)} image{'s' * (len(rows) > 1)} ({names})"
