"""A label table beside a folder of images."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from medrobust.data import labels
from medrobust.data.cells import SUFFIXES, plain, read_cells
from medrobust.data.folders import image_files
from medrobust.data.locating import locate
from medrobust.data.options import SourceOptions
from medrobust.data.source import SPLIT_NAMES, Source
from medrobust.errors import InputError

# Most telling first. A patient may have several lesions, so the patient is the safer group.
_USUAL_NAMES = {
    "image": [
        "image",
        "imageid",
        "imagename",
        "imagepath",
        "filename",
        "file",
        "filepath",
        "path",
        "imageindex",
        "idcode",
        "img",
    ],
    "label": ["label", "class", "dx", "diagnosis", "target", "level", "finding", "category"],
    "group": ["patient", "patientid", "subject", "subjectid", "lesionid", "lesion", "group", "groupid", "caseid"],
    "split": ["split"],
}
_CONDITION = re.compile(r"(.+?)(!=|=|~)(.*)", re.DOTALL)


def read_table(path: Path, options: SourceOptions) -> Source | None:
    if path.is_dir():
        return _read_table_in(path, options)
    if path.suffix.lower() not in SUFFIXES:
        return None
    image_names = {plain(options.image_column)} if options.image_column else set(_USUAL_NAMES["image"])
    cells = read_cells(
        path, lambda row: sum(map(bool, row)) > 1 and any(plain(c) in image_names for c in row), options.sheet
    )
    cells = filtered(path, cells, options.where)
    rows = pd.DataFrame(
        {
            role: _column(path, cells, role, getattr(options, f"{role}_column", None))
            for role in ("image", "group", "split")
        }
    )
    raw, problems = _raw_labels(path, cells, options.label_column)
    folder = Path(options.images) if options.images else path.parent
    return source_of(path, rows.loc[raw.index].assign(label=raw), cells, folder, options, problems)


def source_of(
    path: Path,
    rows: pd.DataFrame,
    cells: pd.DataFrame,
    folder: Path,
    options: SourceOptions,
    problems: dict[int, str],
    files: Sequence[str] | None = None,
) -> Source:
    """`rows` has `image`, the raw `label`, `group` and `split`, by line."""
    classes, unsure, dropped = labels.settled(rows.label, options)
    rows = rows.loc[classes.index].assign(label=classes)
    rows["group"] = rows.group.mask(rows.group.str.lower().isin(labels.NOT_KNOWN), "")
    splits = rows.split.str.lower()
    unknown = splits[~splits.isin(SPLIT_NAMES)] if splits.ne("").any() else splits[:0]
    rows["split"] = splits.map(SPLIT_NAMES).fillna("").astype(str)
    listed = (image_files(folder) if folder.is_dir() else []) if files is None else files
    found, unfound = locate(dict(labels.by_line(rows.image)), folder, listed)
    problems = problems | unsure | unfound
    problems |= {line: f"the split {split!r} is not train, val or test" for line, split in labels.by_line(unknown)}

    rows = rows[~rows.index.isin(list(problems))].assign(file=lambda kept: kept.index.map(found))
    repeated = rows.drop(columns="image").duplicated()
    warnings = [f"{path} repeats {repeated.sum()} rows. Each counts once."] * bool(repeated.any())
    warnings += [f"Left out {dropped} rows of {path} with a blank or uncertain label."] * bool(dropped)
    rows = rows[~repeated]
    return Source.of_files(
        rows[["image", "label", "group", "split"]].reset_index(drop=True),
        folder,
        rows.file.tolist(),
        warnings=warnings,
        problems=[f"{path}, line {line}: {text}" for line, text in sorted(problems.items())],
        columns=cells.loc[rows.index].reset_index(drop=True),
    )


def filtered(path: Path, cells: pd.DataFrame, conditions: Sequence[str]) -> pd.DataFrame:
    """The rows that meet every one of `COLUMN=A,B`, `COLUMN!=A,B` and `COLUMN~PART`."""
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise InputError(f"Cannot read --where {condition!r}. Write COLUMN=A,B or COLUMN!=A,B or COLUMN~PART.")
        column = _named(path, cells, match[1].strip(), "--where").str.casefold()
        values = pd.Series([value.strip().casefold() for value in match[3].split(",")], dtype=str)
        if match[2] == "~":
            cells = cells[column.str.contains("|".join(map(re.escape, values)))]
        else:
            cells = cells[labels.tidy(column).isin(labels.tidy(values)) == (match[2] == "=")]
        if cells.empty:
            raise InputError(f"No row of {path} is left after --where {condition!r}.")
    return cells


def _read_table_in(folder: Path, options: SourceOptions) -> Source | None:
    """A folder stands for the one table in it. Beside class folders too, since the table may name the patients."""
    tables = sorted(p for p in folder.iterdir() if p.suffix.lower() in SUFFIXES and not p.name.startswith((".", "~$")))
    if len(tables) > 1:
        raise InputError(f"{folder} holds several tables: {', '.join(p.name for p in tables)}. Name the one to use.")
    return read_table(tables[0], options) if tables else None


def _raw_labels(path: Path, cells: pd.DataFrame, chosen: str | None) -> tuple["pd.Series[str]", dict[int, str]]:
    """From one column, or from several of which one is on."""
    if chosen and "," in chosen and _find(path, cells, chosen) is None:
        columns = [_named(path, cells, name, "--label-column") for name in chosen.split(",")]
        return labels.from_one_hot(pd.concat(columns, axis=1))
    if not chosen and all(_find(path, cells, name) is None for name in _USUAL_NAMES["label"]):
        flags = cells.loc[:, [labels.is_flag(column) for _, column in cells.items()]]
        if flags.shape[1] > 1:
            found, problems = labels.from_one_hot(flags)
            if (
                len(problems) + found.eq("").sum() <= max(2, 0.05 * len(cells)) < len(cells)
            ):  # else they are findings that go together
                return found, problems
    return _column(path, cells, "label", chosen), {}


def _column(path: Path, cells: pd.DataFrame, role: str, chosen: str | None) -> "pd.Series[str]":
    if chosen:
        return _named(path, cells, chosen, f"--{role}-column")
    for name in _USUAL_NAMES[role]:
        if (column := _find(path, cells, name)) is not None:
            return column
    if role == "split":  # under any name: missing it would let an audit score someone's training images
        for _, column in cells.items():
            if len(values := {value.lower() for value in column.unique()}) > 1 and values <= set(SPLIT_NAMES):
                return column
    if role in ("image", "label"):
        raise InputError(f"{path} has no {role} column with a usual name. {_listed(cells)} Use --{role}-column.")
    return pd.Series("", index=cells.index, dtype=str)


def _named(path: Path, cells: pd.DataFrame, name: str, option: str) -> "pd.Series[str]":
    if (column := _find(path, cells, name)) is None:
        raise InputError(f"{path} has no column {name!r}. {_listed(cells)} Check {option}.")
    return column


def _find(path: Path, cells: pd.DataFrame, wanted: str) -> "pd.Series[str] | None":
    matches = [number for number, name in enumerate(cells.columns) if plain(name) == plain(wanted)]
    if len(matches) > 1:
        raise InputError(f"{path} has {len(matches)} columns named {wanted!r}.")
    return cells.iloc[:, matches[0]] if matches else None


def _listed(cells: pd.DataFrame) -> str:
    return f"Its columns are: {', '.join(cells.columns)[:500]}."
