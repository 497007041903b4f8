"""Keeping a patient, or a picture, on one side of a split."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from medrobust.data.identifiers import keys
from medrobust.data.sources.base import some

_RANK = {"": 0, "train": 0, "val": 1, "test": 2}


def components(count: int, first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Connected components: a number for each of `count` nodes, given the edges from `first` to `second`."""
    if (first == second).all():
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return csgraph.connected_components(links, directed=False)[1]


def linked(links: Iterable["pd.Series[Any]"], count: int) -> NDArray[Any]:
    """A number for each of `count` rows, shared by rows with equal values in one of `links`, indexed by row."""
    pairs = []
    for values in links:
        given = values[values.ne("")]
        _, first, numbers = np.unique(pd.factorize(given)[0], return_index=True, return_inverse=True)
        rows = given.index.to_numpy()
        pairs.append((rows, rows[first][numbers]))
    first, second = map(np.concatenate, zip(*pairs, strict=True))
    return components(count, first, second)


def cluster_ids(rows: pd.DataFrame) -> NDArray[Any]:
    """Each row's cluster: a number shared by rows that are linked through a group, a patient or a picture."""
    rows = rows.reset_index(drop=True)
    pictures = [rows[name] for name in ("picture", "copy") if name in rows]
    return linked([*pictures, *(keys(rows[name]) for name in ("group", "patient") if name in rows)], len(rows))


def marked_as_trained(rows: pd.DataFrame, declared: pd.DataFrame) -> "pd.Series[bool]":
    """The training rows, and the held-out rows whose patient or picture the data also puts in an earlier split.

    `declared` has the `group` and `split` of all that the data lists, whether or not it is among `rows`.
    """
    marked, groups = rows.split.eq("train"), keys(rows.group)
    for sides, earlier in ((["val"], ["train"]), (["", "test"], ["train", "val"])):
        known = set(keys(declared.group[declared.split.isin(earlier)])) - {""}
        is_earlier = rows.split.isin(earlier) | groups.isin(known)
        marked |= rows.split.isin(sides) & rows.cluster_id.isin(rows.cluster_id[is_earlier])
    return marked


def remove_leaks(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Drop pictures with two labels, and whatever a later split also holds. The test set loses nothing to a leak."""
    warnings = []
    # Not by `picture`: two different images can become one when made very small.
    conflicting = rows.groupby("copy").label.transform("nunique") > 1
    if conflicting.any():
        warnings.append(f"Left out {_counted(rows[conflicting])}: the same picture has two labels.")
        rows = rows[~conflicting]
    rank = rows.split.map(_RANK)
    leaking = rank < rank.groupby(rows.cluster_id).transform("max")
    if leaking.any():
        warnings.append(
            f"Left out {_counted(rows[leaking])} from the training side: the same group or picture is held out. "
            "An audit of a model that may have learned from them leaves out those held-out images."
        )
    return rows[~leaking].reset_index(drop=True), warnings


def _counted(rows: pd.DataFrame) -> str:
    return f"{len(rows)} image{'s' if len(rows) > 1 else ''} ({some(rows.image.tolist())})"
