"""Keeping a patient, or a picture, on one side of a split."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_RANK = {"": 0, "train": 0, "val": 1, "test": 2}


def units(rows: pd.DataFrame) -> NDArray[Any]:
    """A number for each row, shared by rows that are linked through a group or an identical picture."""
    pictures, _ = pd.factorize(rows.picture)
    named = rows.group.ne("").to_numpy()
    if not named.any():
        return pictures

    from scipy.sparse import coo_array, csgraph

    count = len(rows)
    groups = pd.factorize(rows.group[named])[0] + count
    links = coo_array((np.ones(len(groups)), (pictures[named], groups)), shape=(2 * count, 2 * count))
    return csgraph.connected_components(links, directed=False)[1][pictures]


def remove_leaks(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Drop pictures with two labels, and whatever a later split also holds. The test set loses nothing to a leak."""
    warnings = []
    rows = rows.assign(unit=units(rows))
    # By the original: two different images can become one picture when made very small.
    conflicting = rows.groupby("original").label.transform("nunique") > 1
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
    names = ", ".join(rows.image[:3]) + (", ..." if len(rows) > 3 else "")
    return f"{len(rows)} image{'s' * (len(rows) > 1)} ({names})"
