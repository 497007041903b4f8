"""Telling whether two identifiers name the same patient or lesion."""

import re
import unicodedata

import pandas as pd

from medrobust.data.tables.labels import whole_number

SEPARATOR = "\n"
"""Between the identifiers in a row's `aliases`. No normalised identifier holds it."""


def normalised(identifier: str) -> str:
    """Without what retyping or a spreadsheet changes: case, Unicode form, spacing and a trailing `.0`.

    Leading zeros count, so 7 and 007 are two patients.
    """
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", identifier).casefold())
    if not text.isascii():
        text = "".join(char for char in text if unicodedata.category(char) != "Cf")  # such as a zero-width space
    return whole_number(re.sub(r"(?<=.)([.,]0+)+$", "", " ".join(text.split())))


def keys(identifiers: "pd.Series[str]") -> "pd.Series[str]":
    """What each identifier is compared by."""
    return identifiers.map({text: normalised(text) for text in identifiers.unique()}).astype(str)


def identifiers_of(rows: pd.DataFrame) -> "pd.Series[str]":
    """Every identifier of these rows, under the index of its row."""
    columns = [rows[name] for name in ("group", "patient", "aliases") if name in rows]
    found: pd.Series[str] = pd.concat(columns).str.split(SEPARATOR).explode().astype(str)
    return found.loc[found != ""]
