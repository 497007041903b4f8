"""A label table beside a folder of images."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from medrobust.data.options import SourceOptions
from medrobust.data.sources.base import Source, some
from medrobust.data.sources.folders import ARCHIVES, Listing, list_folder
from medrobust.data.tables import labels
from medrobust.data.tables.columns import IMAGE_NAMES, Table, image_column, label_columns
from medrobust.data.tables.group_columns import group_columns, joined_groups
from medrobust.data.tables.locating import locate
from medrobust.data.tables.split_column import is_split_column, split_column, splits_in
from medrobust.data.tables.spreadsheet import SUFFIXES, plain, read_cells
from medrobust.errors import InputError

_CONDITION = re.compile(r"(.+?)(!=|=|~)(.*)", re.DOTALL)


def read_table(path: Path, options: SourceOptions) -> Source | None:
    if path.is_dir():
        return _read_table_in(path, options)
    if path.suffix.lower() not in SUFFIXES:
        return None
    image_names = {plain(options.image_column)} if options.image_column else set(IMAGE_NAMES)
    cells = read_cells(
        path, lambda row: sum(map(bool, row)) > 1 and any(plain(c) in image_names for c in row), options.sheet
    )
    whole, table = Table(path, cells), Table(path, filtered(path, cells, options.where))
    folder = Path(options.images) if options.images else path.parent
    listing = list_folder(folder) if folder.is_dir() else Listing([], [], [])

    image = image_column(table, options.image_column, folder, listing.images)
    label = label_columns(table, options.label_column)
    taken = [column.name for column in (image, *label)]
    split = split_column(table, options.split_column, options.split_map, taken)
    split_columns = [] if split is None else [split]
    # Rows that --where drops still link patients, and still say who was trained on.
    group = group_columns(whole, options.group_column, [*taken, *(column.name for column in split_columns)])
    declared = joined_groups(whole, group, ask=not options.group_column)
    declared["split"] = _whole_split(whole, split, options)

    raw, problems = (label[0], {}) if len(label) == 1 else labels.from_one_hot(pd.concat(label, axis=1))
    rows = declared.loc[raw.index].assign(image=image, label=raw)
    if split is None:
        rows["split"] = ""
        # After `--where set=val`, those rows are the test, and no earlier split.
        declared = declared[~(declared.index.isin(rows.index) & declared.split.eq("val"))]
    else:
        for line, value in labels.by_line(split[declared.split[split.index] == ""]):
            problems[line] = f"the split {value!r} in {split.name!r} is not train, val or test (see --split-map)"
    source = source_of(path, rows, table.cells, folder, options, problems, listing.images)
    roles = {"image": [image], "label": label, "group": group, "split": split_columns}
    source.taken = {role: [str(column.name) for column in columns] for role, columns in roles.items()}
    source.declared = declared
    if archives := [file for file in listing.others if file.lower().endswith(ARCHIVES)]:
        source.notes.append(f"Archives in {folder} were not read: {some(archives)}.")
    return source


def _whole_split(whole: Table, split: "pd.Series[str] | None", options: SourceOptions) -> "pd.Series[str] | str":
    """The split of every line. After `--where set=test`, only the whole table shows that `set` is one."""
    if split is not None:
        return splits_in(whole.named(str(split.name), "--split-column"), options.split_map)
    if options.where and not options.split_column:
        for _, column in whole.cells.items():
            if is_split_column(column):
                return splits_in(column)
    return ""


def source_of(
    path: Path,
    rows: pd.DataFrame,
    cells: pd.DataFrame,
    folder: Path,
    options: SourceOptions,
    problems: dict[int, str],
    files: Sequence[str],
) -> Source:
    """`rows` has `image`, the raw `label`, `group` and `split`, by line. `files` are the images in `folder`."""
    classes, unsure, dropped = labels.settled(rows.label, options)
    rows = rows.loc[classes.index].assign(label=classes)
    rows["group"] = rows.group.mask(rows.group.str.lower().isin(labels.NOT_KNOWN), "")
    found, unfound = locate(dict(labels.by_line(rows.image)), folder, files)
    problems = problems | unsure | unfound

    rows = rows[~rows.index.isin(list(problems))].assign(file=lambda kept: kept.index.map(found))
    repeated = rows.duplicated(["label", "group", "split", "file"])
    warnings = [f"{path} repeats {repeated.sum()} rows. Each counts once."] * bool(repeated.any())
    warnings += [f"Left out {dropped} rows of {path} with a blank or uncertain label."] * bool(dropped)
    rows = rows[~repeated]
    notes = []
    if unnamed := sorted(set(files) - set(found.values())):
        notes.append(f"Images in {folder} that no row in use names: {len(unnamed):,} ({some(unnamed, 3)}).")
    return Source.of_files(
        rows.filter(["image", "label", "group", "split", "aliases"]).reset_index(drop=True),
        folder,
        rows.file.tolist(),
        warnings=warnings,
        notes=notes,
        problems=[f"{path}, line {line}: {text}" for line, text in sorted(problems.items())],
        columns=cells.loc[rows.index].reset_index(drop=True),
    )


def filtered(path: Path, cells: pd.DataFrame, conditions: Sequence[str]) -> pd.DataFrame:
    """The rows that meet every one of `COLUMN=A,B`, `COLUMN!=A,B` and `COLUMN~PART`."""
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise InputError(f"Cannot read --where {condition!r}. Write COLUMN=A,B or COLUMN!=A,B or COLUMN~PART.")
        column = Table(path, cells).named(match[1].strip(), "--where").str.casefold()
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
