"""A table's patients and lesions. Rows that share an identifier in any group column are one group."""

import re
from collections.abc import Sequence

import pandas as pd

from medrobust.data.identifiers import SEPARATOR, keys
from medrobust.data.leaks import linked
from medrobust.data.tables import labels
from medrobust.data.tables.columns import NONE, ColumnError, Table, described
from medrobust.data.tables.spreadsheet import plain

# The first of these that a table has gives the groups their names.
_NAMES = ("patient", "patientid", "subject", "subjectid", "lesionid", "lesion", "group", "groupid", "caseid")
_RARER_NAME = re.compile(r"(patient|subject|participant|lesion)(id|no|nr|num|number|code|uid)|participant|mrn")
# A group larger than a test set that joins more patients than this may be a study arm, so the user is asked.
_LARGEST_SHARE, _MOST_JOINED = 0.2, 3


def group_columns(table: Table, chosen: str | None, taken: Sequence[object]) -> list["pd.Series[str]"]:
    """`taken` names the columns that have another role."""
    if chosen == NONE:
        return []
    if chosen:
        return table.several(chosen, "--group-column")
    columns = table.usual(_NAMES)
    columns = columns[:1] + [column for column in columns[1:] if column.name not in taken]
    for name, column in table.cells.items():
        if name not in taken and plain(str(name)) not in _NAMES and _RARER_NAME.fullmatch(plain(str(name))):
            known = keys(labels.known(column))
            if known[known != ""].duplicated().any():
                columns.append(column)
    return columns


def joined_groups(table: Table, columns: Sequence["pd.Series[str]"], *, ask: bool) -> pd.DataFrame:
    """Each line's `group`, and its `aliases`: its identifiers in every column, for a model's record."""
    if not columns:
        return pd.DataFrame({"group": "", "aliases": ""}, index=table.cells.index, dtype=str)
    first, qualified = labels.known(columns[0]), [_qualified(column) for column in columns]
    aliases = [keys(first), *qualified]
    identifiers = pd.concat([column.reset_index(drop=True) for column in aliases])
    cluster = pd.Series(linked([identifiers], len(first)), first.index)
    sizes = cluster.map(cluster.value_counts())
    is_large = (sizes > _LARGEST_SHARE * len(cluster)) & first.ne("")
    if ask and (patients := aliases[0][is_large].groupby(cluster[is_large]).nunique().max()) > _MOST_JOINED:
        question = f"{table.path}: the group columns {described(columns)} would join {patients} patients into one"
        advice = "so some of them may not identify a patient or lesion. Name those that do with --group-column."
        raise ColumnError(f"{question}, {advice}", "group_column", first_match=str(columns[0].name))
    group = first.mask(first == "").groupby(cluster).transform("first")
    for column in qualified[1:]:
        group = group.fillna(column.mask((column == "") | (sizes == 1)).groupby(cluster).transform("first"))
    every = [SEPARATOR.join(dict.fromkeys(filter(None, row))) for row in zip(*aliases, strict=True)]
    return pd.DataFrame({"group": group.fillna(""), "aliases": every}, dtype=str)


def _qualified(column: "pd.Series[str]") -> "pd.Series[str]":
    """A bare number means something only in its own column: lesion 7 is not patient 7."""
    known = keys(labels.known(column))
    return known.mask(known.str.isdecimal(), plain(str(column.name)).removesuffix("id") + " " + known)
