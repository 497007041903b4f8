"""Matching the names in a table to files."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from medrobust.errors import InputError


def locate(names: Mapping[int, str], folder: Path, files: Sequence[str]) -> tuple[dict[int, str], dict[int, str]]:
    """Each line's file, or its problem. `files` are relative to `folder`.

    A name may lack the extension and leading folders. Failing that, it may have leading folders that this copy of the
    data lacks, another case, or have lost leading zeros in a spreadsheet, as long as no other row claims that file.
    """
    if not folder.is_dir():
        raise InputError(f"The image folder {folder} does not exist.")
    wanted = {line: _composed(name).replace("\\", "/").removeprefix("./") for line, name in names.items()}
    whole = {_composed(file): file for file in files}
    found = {line: [whole[name]] for line, name in wanted.items() if name in whole}
    if len(found) < len(wanted):
        by_ending = _by_ending(whole, {name.count("/") for name in wanted.values()})
        for line in wanted.keys() - found.keys():
            is_file = os.path.isfile(os.path.join(folder, wanted[line]))  # noqa: PTH113, PTH118 (never raises)
            found[line] = [wanted[line]] if is_file else by_ending.get(wanted[line], [])
    if missing := [line for line in wanted if not found[line]]:
        claimed = {file for matches in found.values() for file in matches}
        loose = defaultdict(set)
        for name, file in whole.items():
            for key in (name, name.rpartition(".")[0]) if file not in claimed else ():
                loose[_loosely(key)].add(file)
                loose[_loosely(key.rpartition("/")[2]) + "/"].add(file)  # for a bare name, in any folder
        takers = defaultdict(set)
        for line in missing:
            parts = wanted[line].split("/")
            keys = [_loosely("/".join(parts[n:])) for n in range(len(parts))] + [_loosely(parts[0]) + "/"] * (
                len(parts) == 1
            )
            found[line] = sorted(next((loose[key] for key in keys if key in loose), ()))
            for file in found[line]:
                takers[file].add(wanted[line])
        found |= {line: [] for line in missing if len(found[line]) == 1 and len(takers[found[line][0]]) > 1}
    problems = {
        line: f"{names[line]!r} could be {' or '.join(matches[:3])}"
        if matches
        else f"no image {names[line]!r} under {folder} (--images names another folder)"
        for line, matches in found.items()
        if len(matches) != 1
    }
    return {line: found[line][0] for line in wanted if line not in problems}, problems


def _by_ending(files: Mapping[str, str], depths: set[int]) -> dict[str, list[str]]:
    """Each file under its last parts, with and without its extension."""
    by_ending = defaultdict(list)
    for name, file in files.items():
        parts = name.split("/")
        for ending in {"/".join(parts[-depth - 1 :]) for depth in depths}:
            by_ending[ending].append(file)
            if "." in parts[-1]:
                by_ending[ending.rpartition(".")[0]].append(file)
    return by_ending


def _loosely(name: str) -> str:
    number = name.removesuffix(".0")
    return number.lstrip("0") if number.isdecimal() else name.casefold()


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)
