"""Tables as CSV that a spreadsheet can open safely."""

import re

import pandas as pd

_FORMULA = re.compile(r"^(?=\s*[=+@-]|[\t\r])")


def csv_text(table: pd.DataFrame, float_format: str | None = None) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = table.copy()
    for name in table.columns:
        if pd.api.types.is_string_dtype(table[name]):
            safe[name] = table[name].map({text: _FORMULA.sub("'", text) for text in table[name].unique()})
    return safe.to_csv(index=False, float_format=float_format, lineterminator="\n")
