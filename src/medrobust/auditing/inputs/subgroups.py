"""Dividing an audit's images by a column of the label table."""

import numpy as np
import pandas as pd

from medrobust.errors import InputError

MOST_GROUPS = 20
_MOST_NUMBERS = 8
_BLANK = "(not given)"


def subgroups_of(name: str, values: "pd.Series[str]") -> "pd.Series[str]":
    """Each image's subgroup. A column of many numbers is cut at its quartiles."""
    values = values.fillna("").astype(str).str.strip()
    given = values[~values.str.lower().isin(["", "nan", "na", "n/a", "none", "null"])]
    numbers = pd.to_numeric(given, errors="coerce")
    if given.nunique() > _MOST_NUMBERS and np.isfinite(numbers).all():
        quarters = numbers.groupby(pd.qcut(numbers, 4, labels=False, duplicates="drop"))
        given = quarters.transform("min").map("{:g}".format) + " to " + quarters.transform("max").map("{:g}".format)
    elif given.nunique() > MOST_GROUPS:
        raise InputError(
            f"The column {name!r} has {given.nunique()} values. More than {MOST_GROUPS} subgroups would be too small "
            "to say anything, and could name patients."
        )
    return given.reindex(values.index, fill_value=_BLANK)
