"""A label table beside a folder of images."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from medrobust.data.options import SourceOptions
from medrobust.data.sources.base import Source, some
from medrobust.data.sources.folders import list_folder
from medrobust.data.tables import labels
from medrobust.data.tables.columns import IMAGE_NAMES, Table, image_column, label_columns
from medrobust.data.tables.group_columns import group_columns, joined_groups
from medrobust.data.tables.locating import locate
from medrobust.data.tables.split_column import is_split_column, split_column, splits_in
from medrobust.data.tables.spreadsheet import SUFFIXES, plain, read_cells
from medrobust.errors import InputError


def read_table(path: Path, options: SourceOptions) -> Source | None:
    """A folder stands for the one table in it. Beside class folders too, since the table may name the patients."""
    candidates = [p for p in sorted(path.iterdir()) if not p.name.startswith((".", "~$"))] if path.is_dir() else [path]
    if not (tables := [candidate for candidate in candidates if candidate.suffix.lower() in SUFFIXES]):
        return None
    if len(tables) > 1:
        raise InputError(f"{path} holds several tables: {', '.join(p.name for p in tables)}. Name the one to use.")
    path, folder = tables[0], Path(options.images or tables[0].parent)
    image_names = {plain(options.image_column)} if options.image_column else set(IMAGE_NAMES)

    def is_header(row: Sequence[str]) -> bool:
        return sum(map(bool, row)) > 1 and any(plain(cell) in image_names for cell in row)

    whole = Table(path, read_cells(path, is_header, options.sheet))
    if not folder.is_dir():
        raise InputError(f"The image folder {folder} does not exist.")
    table, listing = whole.where(options.where), list_folder(folder)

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
        for line, value in split[declared.split[split.index] == ""].items():
            problems[line] = f"the split {value!r} in {split.name!r} is not train, val or test (see --split-map)"
    source = source_of(table, rows, folder, listing.images, options, problems=problems)
    roles = {"image": [image], "label": label, "group": group, "split": split_columns}
    source.taken = {role: [str(column.name) for column in columns] for role, columns in roles.items()}
    source.declared = declared
    if listing.archives:
        source.notes.append(f"Archives in {folder} were not read: {some(listing.archives)}.")
    return source


def _whole_split(whole: Table, split: "pd.Series[str] | None", options: SourceOptions) -> "pd.Series[str] | str":
    """The split of every line. After `--where set=test`, only the whole table shows that `set` is one."""
    if split is not None:
        return splits_in(whole.named(str(split.name), "--split-column"), options.split_map)
    columns = [column for _, column in whole.cells.items()] if options.where and not options.split_column else []
    return next(map(splits_in, filter(is_split_column, columns)), "")


def source_of(
    table: Table, rows: pd.DataFrame, folder: Path, files: list[str], options: SourceOptions, problems: labels.ByLine
) -> Source:
    """`rows` has `image`, the raw `label`, `group` and `split`, by line. `files` are the images in `folder`."""
    classes, unlabelled, dropped = labels.resolve(rows.label, options)
    rows = rows.loc[classes.index].assign(label=classes)
    found, missing = locate(rows.image.to_dict(), folder, files)
    problems = problems | unlabelled | missing

    rows = rows[~rows.index.isin(list(problems))].assign(file=lambda kept: kept.index.map(found))
    repeated = rows.duplicated(["label", "group", "split", "file"])
    rows = rows[~repeated]
    kept = rows.filter(["image", "label", "group", "split", "aliases"]).reset_index(drop=True)
    source = Source.of_files(kept, folder, rows.file.tolist())
    source.columns = table.cells.loc[rows.index].reset_index(drop=True)
    source.problems = [f"{table.path}, line {line}: {text}" for line, text in sorted(problems.items())]
    if repeated.any():
        source.warnings.append(f"{table.path} repeats {repeated.sum()} rows. Each counts once.")
    if dropped:
        source.warnings.append(f"Left out {dropped} rows of {table.path} with a blank or uncertain label.")
    if unnamed := sorted(set(files) - set(found.values())):
        source.notes.append(f"Images in {folder} that no row in use names: {len(unnamed):,} ({some(unnamed, 3)}).")
    return source
