"""Telling files apart by their content, and the limits on their size."""

from pathlib import Path

from medrobust.errors import InputError

MOST_PIXELS = 80_000_000
MOST_BYTES = 512 * 2**20
HEAD = 352
"""Enough bytes to know any of these formats by."""

_RASTERS = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"II+\0", b"BM")
_VOLUMES = (b"NRRD", b"ObjectType")


def is_dicom(head: bytes) -> bool:
    """With the preamble, or starting straight at an element of group 2 or 8."""
    is_bare = (head[:2] in (b"\2\0", b"\x08\0") and head[3:4] == b"\0") or head.startswith(b"\0\x08\0")
    return head[128:132] == b"DICM" or (is_bare and len(head) > 128)


def is_image(head: bytes) -> bool:
    return head.startswith(_RASTERS) or is_dicom(head)


def is_volume(head: bytes, name: str) -> bool:
    return head.startswith(_VOLUMES) or head[344:347] in (b"n+1", b"ni1") or name.lower().endswith((".nii", ".nii.gz"))


def require_few_pixels(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise ValueError(f"it has {width:,} x {height:,} pixels, and the limit is {MOST_PIXELS:,}")


def read_bytes(path: Path, most: int | None = None) -> bytes:
    try:
        if most is not None and (size := path.stat().st_size) > most:
            raise InputError(f"{path}: it has {size >> 20:,} MB, and the limit is {most >> 20:,} MB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
