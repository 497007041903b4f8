"""The cells of a CSV, TSV or Excel file, as trimmed text, so that patients 7 and 007 stay apart."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from medrobust.data.images.formats import read_bytes
from medrobust.errors import InputError

SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm")
MOST_ROWS = 1_000_000
MOST_CELLS = 10_000_000
MOST_BYTES = 128 * 2**20
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20

Lines = Iterator[tuple[int, list[str]]]
IsHeader = Callable[[Sequence[str]], bool]


def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def read_cells(path: Path, is_header: IsHeader, sheet: str | None = None) -> pd.DataFrame:
    """Indexed by line number. Titles above the header, and empty lines, are passed over."""
    content = read_bytes(path, MOST_BYTES)
    is_workbook = zipfile.is_zipfile(path)
    lines = _sheet_lines(path, content, is_header, sheet) if is_workbook else _text_lines(path, content, is_header)
    top = list(islice(lines, _LINES_BEFORE_HEADER))
    start = next((number for number, (_, row) in enumerate(top) if is_header(row)), 0)
    names, rows = top[start][1] if top else [], {}
    for line, row in chain(top[start + 1 :], lines):
        if any(row[len(names) :]):
            raise InputError(f"{path}, line {line}: {len(row)} cells, but the header names {len(names)} columns.")
        rows[line] = (row + [""] * len(names))[: len(names)]
        _require_small(path, len(rows), len(rows) * len(names))
    if not rows:
        raise InputError(f"{path} needs a header and at least one row.")
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype=str)


def _require_small(path: Path, rows: int, cells: int) -> None:
    if rows > MOST_ROWS or cells > MOST_CELLS:
        raise InputError(f"{path} is too large: the limits are {MOST_ROWS:,} rows and {MOST_CELLS:,} cells.")


def _filled(rows: Iterable[tuple[int, Iterable[str]]]) -> Lines:
    return ((line, cells) for line, row in rows if any(cells := [cell.strip() for cell in row]))


def _text_lines(path: Path, content: bytes, is_header: IsHeader) -> Lines:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as .xlsx.") from error
    first = [line for line in text[: 2**16].splitlines() if line.strip()][:_LINES_BEFORE_HEADER] or [""]
    header = next((line for line in first if is_header(re.split(f"[{_DELIMITERS}]", line))), first[0])
    delimiter = max(_DELIMITERS, key=header.count)
    _require_small(path, max(text.count("\n"), text.count("\r")) - 2 * _LINES_BEFORE_HEADER, text.count(delimiter))
    stream = io.StringIO(text, newline=None)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    try:
        yield from _filled((reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error


def _sheet_lines(path: Path, content: bytes, is_header: IsHeader, chosen: str | None) -> Lines:
    import openpyxl

    def lines(name: str) -> Lines:
        sheet = book[name]
        sheet.reset_dimensions()  # many writers state them wrongly
        rows = enumerate(sheet.iter_rows(), 1)
        return _filled((line, [_text(cell.value, cell.number_format) for cell in row]) for line, row in rows)

    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MOST_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MOST_BYTES >> 20} MB. Save it as CSV UTF-8.")
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        names = [sheet.title for sheet in book.worksheets]
        tables = [name for name in names if any(is_header(row) for _, row in islice(lines(name), _LINES_BEFORE_HEADER))]
        if (chosen not in names) if chosen else len(tables) > 1:
            raise InputError(f"{path} has the sheets {', '.join(map(repr, names))}. Name the one to use with --sheet.")
        yield from lines(chosen or (tables or names)[0])
    except (InputError, MemoryError):
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own errors
        raise InputError(f"{path} cannot be read as an Excel workbook: {error}") from error


def _text(value: object, number_format: str | None) -> str:
    """As the sheet shows it, where that matters to an identifier."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        return str(int(value)).zfill(len(number_format) if number_format and set(number_format) == {"0"} else 0)
    return "" if value is None else str(value)
