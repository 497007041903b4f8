"""Images sorted into folders: `[split/]class/[patient/]image`."""

import os
from pathlib import Path, PurePosixPath

import pandas as pd

from medrobust.data.decode import SUFFIXES
from medrobust.data.source import SPLIT_NAMES, Source, TableOptions, stamp_files
from medrobust.errors import InputError

# Files that mean to be images are listed even if unreadable, so that they are refused and not silently left out.
_IMAGE_SUFFIXES = {*SUFFIXES, ".jfif", ".dcm", ".dicom", ".gif", ".webp", ".jp2", ".heic", ".nii", ".gz", ""}
_NOTES = {"readme", "license", "licence"}


def image_files(root: Path) -> list[PurePosixPath]:
    """Every image under `root`, relative to it and sorted, without the litter of operating systems."""
    found = []
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_refuse):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX", "@eaDir"))]
        relative = PurePosixPath(Path(folder).relative_to(root).as_posix())
        for name in names:
            path = relative / name
            if not name.startswith(".") and name.lower() not in _NOTES and path.suffix.lower() in _IMAGE_SUFFIXES:
                found.append(path)
    return sorted(found, key=str)


def _refuse(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}.")


def read_folders(root: Path, options: TableOptions) -> Source | None:
    if not root.is_dir():
        return None
    everything = image_files(root)
    files = [file for file in everything if len(file.parts) > 1]
    if not files:
        raise InputError(f"{root} has no class folders with images in them, and no label table.")
    warnings = []
    if loose := len(everything) - len(files):
        warnings.append(f"Left out {loose} files that lie directly in {root}, outside any class folder.")

    tops = {file.parts[0] for file in files}
    has_splits = any(top.lower() in SPLIT_NAMES for top in tops)
    if has_splits and (others := sorted(top for top in tops if top.lower() not in SPLIT_NAMES)):
        raise InputError(f"{root} mixes split folders with others: {', '.join(others)}. Move those elsewhere.")

    rows = []
    for file in files:
        split, parts = (SPLIT_NAMES[file.parts[0].lower()], file.parts[1:]) if has_splits else ("", file.parts)
        if len(parts) < 2:
            raise InputError(f"{root / file} is in no class folder.")
        rows.append((str(file), parts[0], parts[1] if len(parts) > 2 else "", split))
    table = pd.DataFrame(rows, columns=["image", "label", "group", "split"])
    if table.group.eq(table.group[0]).all():  # as in `class/images/`, which names no patient
        table["group"] = ""
    paths = [root / file for file in files]
    return Source(table, lambda: iter(paths), stamp_files(paths), warnings=warnings)
