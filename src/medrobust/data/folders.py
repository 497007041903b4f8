"""Images sorted into folders: `[split/]class/[patient/]image`."""

import os
from pathlib import Path

import pandas as pd

from medrobust.data.formats import HEAD, is_image
from medrobust.data.labels import mapped
from medrobust.data.options import SourceOptions
from medrobust.data.source import SPLIT_NAMES, Source
from medrobust.errors import InputError

# Files that mean to be images are listed even if unreadable, so that they are refused and not silently left out.
_IMAGE_SUFFIXES = {
    "png",
    "jpg",
    "jpeg",
    "jfif",
    "tif",
    "tiff",
    "bmp",
    "dcm",
    "dicom",
    "ima",
    "gif",
    "webp",
    "jp2",
    "heic",
}
_IMAGE_SUFFIXES |= {"nii", "gz", "nrrd", "mha", "mhd"}
_NOTES = {"readme", "license", "licence", "dicomdir", "version", "lockfile", "icon\r"}
_LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def image_files(root: Path) -> list[str]:
    """Every image under `root`, relative to it and sorted, without the litter of operating systems."""
    found = []
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_refuse):
        here = Path(folder)
        subfolders[:] = [name for name in subfolders if not name.startswith(_LITTER) and not _leads_back(here / name)]
        prefix = "" if here == root else f"{here.relative_to(root).as_posix()}/"
        found += [prefix + name for name in names if _is_image(here, name)]
    return sorted(found)


def _is_image(folder: Path, name: str) -> bool:
    _, dot, suffix = name.lower().rpartition(".")
    if name.startswith(".") or name.lower() in _NOTES:
        return False
    if not dot or suffix in _IMAGE_SUFFIXES or suffix.isdecimal():  # DICOM files are often named by their UID
        return True
    if suffix in ("txt", "csv", "json", "xml", "md") or not (folder / name).is_file():
        return False
    try:
        with (folder / name).open("rb") as file:
            return is_image(file.read(HEAD))
    except OSError:
        return True


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def _refuse(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}.")


def read_folders(root: Path, options: SourceOptions) -> Source | None:
    if not root.is_dir():
        return None
    options.refuse_table_options(root)
    everything = image_files(root)
    files = [file for file in everything if "/" in file]
    if not files:
        raise InputError(f"{root} has no class folders with images in them, and no label table.")
    warnings = []
    if loose := len(everything) - len(files):
        warnings.append(f"Left out {loose} files that lie directly in {root}, outside any class folder.")

    tops = {file.partition("/")[0] for file in files}
    has_splits = any(top.lower() in SPLIT_NAMES for top in tops)
    if has_splits and (others := sorted(top for top in tops if top.lower() not in SPLIT_NAMES)):
        raise InputError(f"{root} mixes split folders with others: {', '.join(others)}. Move those elsewhere.")

    rows, problems = [], []
    for file in files:
        parts = file.split("/")
        split = SPLIT_NAMES[parts.pop(0).lower()] if has_splits else ""
        if len(parts) < 2:
            problems.append(f"{root / file} is in no class folder.")
        else:
            rows.append((file, parts[0], parts[1] if len(parts) > 2 else "", split))
    table = pd.DataFrame(rows, columns=["image", "label", "group", "split"], dtype=str)
    if table.group.nunique() == 1:  # as in `class/images/`, which names no patient
        table["group"] = ""
    table["label"] = mapped(table.label, options.map)
    return Source.of_files(table, root, table.image.tolist(), warnings=warnings, problems=problems)
