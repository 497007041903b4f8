"""What `check` says of a data set."""

from typing import Any

from medrobust.data.dataset import Dataset
from medrobust.data.sources.base import some


def class_title(data: Dataset, name: str) -> str:
    return f"{name} (positive)" if name == data.positive else name


def columns_taken(data: Dataset) -> str:
    roles = [f"{role}: {', '.join(map(repr, names)) or 'none'}" for role, names in data.source.taken.items()]
    return f"Columns taken for {'; '.join(roles)}."


def inventory(data: Dataset) -> dict[str, Any]:
    rows, warnings = data.rows, list(data.warnings)
    named = rows.group[rows.group != ""]
    if len(data.classes) < 2:
        warnings.append(f"There is only the class {data.classes[0]!r}. Training needs at least two.")
    notes = list(data.source.notes)
    taken = [name for names in data.source.taken.values() for name in names]
    if taken and (others := [name for name in data.source.columns.columns if name and name not in taken]):
        notes.insert(0, f"Other columns: {some(others, 30)}.")
    if len(data.classes) == 2 and data.positive is None:
        notes.append("It is not evident which class is the disease. Say so with --positive.")
    if 0 < len(named) < len(rows):
        notes.append(f"{len(rows) - len(named):,} images have no group, so each counts as a patient of its own.")
    if repeats := int(rows["copy"].duplicated().sum()):
        notes.append(f"Copies of other images: {repeats:,}. Copies stay together in any split.")
    return {
        "classes": {name: int(rows.label.eq(name).sum()) for name in data.classes},
        "columns": data.source.taken,
        "groups": named.nunique() or None,
        "splits": {name: count for name in ("train", "val", "test") if (count := int(rows.split.eq(name).sum()))},
        "warnings": warnings,
        "problems": list(data.skipped),
        "notes": notes,
        "positive": data.positive,
        "size": data.size,
        "channels": data.channels,
    }
