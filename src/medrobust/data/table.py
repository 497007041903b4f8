"""A label table beside a folder of images."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from medrobust.data.folders import image_files
from medrobust.data.source import SPLIT_NAMES, Source, TableOptions, stamp_files
from medrobust.errors import InputError, listing

_SUFFIXES = (".csv", ".tsv")
# Most telling first. A patient may have several lesions, so the patient is the safer group.
_USUAL_NAMES = {
    "image": ["image", "imageid", "imagename", "imagepath", "filename", "file", "filepath", "path"],
    "label": ["label", "class", "dx", "diagnosis", "target", "level"],
    "group": ["patient", "patientid", "subject", "subjectid", "lesionid", "lesion", "group", "groupid"],
    "split": ["split"],
}
_NOT_KNOWN = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}


def read_table(path: Path, options: TableOptions) -> Source | None:
    if path.is_dir():
        return _read_table_in(path, options)
    if path.suffix.lower() not in _SUFFIXES:
        return None
    cells = _read_cells(path)
    rows = pd.DataFrame(
        {
            "image": _column(path, cells, "image", options.image_column),
            "label": _column(path, cells, "label", options.label_column).str.replace(
                r"^(-?\d+)\.0+$", r"\1", regex=True
            ),
            "group": _column(path, cells, "group", options.group_column),
            "split": _column(path, cells, "split", None).str.lower(),
        }
    )
    rows["group"] = rows.group.mask(rows.group.str.lower().isin(_NOT_KNOWN), "")
    folder = Path(options.images) if options.images else path.parent
    files, problems = _locate(rows.image, folder)
    problems += _label_problems(rows)
    if problems:
        raise InputError(
            listing(f"{path} cannot be used:", [f"line {line}: {text}" for line, text in sorted(problems)])
        )

    rows["split"] = rows.split.map(SPLIT_NAMES).fillna("")
    repeated = rows.assign(image=files).duplicated().to_numpy()
    warnings = [f"{path} repeats {repeated.sum()} rows. Each counts once."] if repeated.any() else []
    paths = [folder / file for file, again in zip(files, repeated, strict=True) if not again]
    rows, cells = (table[~repeated].reset_index(drop=True) for table in (rows, cells))
    return Source(rows, lambda: iter(paths), stamp_files(paths), warnings=warnings, columns=cells)


def _read_table_in(folder: Path, options: TableOptions) -> Source | None:
    """A folder stands for the one table in it. Beside class folders too, since the table may name the patients."""
    tables = sorted(p for p in folder.iterdir() if p.suffix.lower() in _SUFFIXES and not p.name.startswith("."))
    if len(tables) > 1:
        raise InputError(f"{folder} holds several tables: {', '.join(p.name for p in tables)}. Name the one to use.")
    return read_table(tables[0], options) if tables else None


def _read_cells(path: Path) -> pd.DataFrame:
    """Every cell as trimmed text, indexed by line number, so that patients 7 and 007 stay apart."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        header = next((line for line in text.splitlines() if line.strip()), "")
        reader = csv.reader(
            io.StringIO(text), delimiter=max(",;\t|", key=header.count), skipinitialspace=True, strict=True
        )
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    lines = {line: row for line, row in rows if any(row)}
    if len(lines) < 2:
        raise InputError(f"{path} needs a header and at least one row.")
    names = lines.pop(min(lines))
    for line, row in lines.items():
        if any(row[len(names) :]):
            raise InputError(f"{path}, line {line}: {len(row)} cells, but the first line names {len(names)} columns.")
    padded = [(row + [""] * len(names))[: len(names)] for row in lines.values()]
    return pd.DataFrame(padded, index=list(lines), columns=names, dtype=str)


def _column(path: Path, cells: pd.DataFrame, role: str, chosen: str | None) -> "pd.Series[str]":
    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.casefold())

    for wanted in [chosen] if chosen else _USUAL_NAMES[role]:
        matches = [number for number, name in enumerate(cells.columns) if plain(name) == plain(wanted)]
        if len(matches) > 1:
            raise InputError(f"{path} has {len(matches)} columns named {wanted!r}.")
        if matches:
            return cells.iloc[:, matches[0]]
    if chosen or role in ("image", "label"):
        missing = f"no column {chosen!r}" if chosen else f"no {role} column with a usual name"
        raise InputError(f"{path} has {missing}. Its columns are: {', '.join(cells.columns)}. Use --{role}-column.")
    return pd.Series("", index=cells.index)


def _label_problems(rows: pd.DataFrame) -> list[tuple[int, str]]:
    unsure = rows.label[rows.label.str.lower().isin(_NOT_KNOWN | {"-1"})]
    problems = [(line, f"the label {label!r} is blank or uncertain") for line, label in _by_line(unsure)]
    spellings = rows.label.groupby(rows.label.str.casefold()).transform("first")
    problems += [
        (line, f"the label {label!r} is spelled {spellings[line]!r} elsewhere")
        for line, label in _by_line(rows.label[rows.label != spellings])
    ]
    if rows.split.ne("").any():
        unknown = rows.split[~rows.split.isin(SPLIT_NAMES)]
        problems += [(line, f"the split {split!r} is not train, val or test") for line, split in _by_line(unknown)]
    return problems


def _locate(names: "pd.Series[str]", folder: Path) -> tuple[list[str], list[tuple[int, str]]]:
    """Match each name to one file. A name may lack the extension and any leading folders."""
    if not folder.is_dir():
        raise InputError(f"The image folder {folder} does not exist.")
    by_name = defaultdict(list)
    for file in image_files(folder):
        for key in {_composed(file.name), _composed(file.stem)}:
            by_name[key].append(file)

    files, problems = [], []
    for line, name in _by_line(names):
        wanted = PurePosixPath(_composed(name).replace("\\", "/"))
        found: Sequence[PurePosixPath] = [wanted]
        if not (folder / wanted).is_file():
            parents = wanted.parts[:-1]
            found = [f for f in by_name.get(wanted.name, []) if f.parts[-len(wanted.parts) : -1] == parents]
        if not found:
            problems.append((line, f"no image {name!r} under {folder} (--images names another folder)"))
        elif len(found) > 1:
            problems.append((line, f"{name!r} could be {' or '.join(map(str, found[:3]))}"))
        files.append(str(found[0]) if found else "")
    return files, problems


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _by_line(column: "pd.Series[str]") -> list[tuple[int, str]]:
    return list(zip(column.index, column, strict=True))
