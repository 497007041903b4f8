"""From a file or an array to the picture that a model sees. Training, audit and prediction all come through here."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from medrobust.data.images.formats import HEAD, MOST_BYTES, is_dicom, is_volume, read_bytes, require_few_pixels
from medrobust.data.images.windowing import shaded, through
from medrobust.data.options import Window
from medrobust.errors import InputError

Picture = NDArray[Any]
"""(C, H, W), uint8 or uint16, with C = 1 unless the picture really has colour."""

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Real files break their standards in small ways. Filters are shared, so enter this outside the threads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        warnings.filterwarnings("ignore", "Corrupt EXIF data", module="PIL")
        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower
        yield


class Decoded(NamedTuple):
    picture: Picture
    patient: str = ""
    """From a DICOM header."""


def read_image(path: str | Path, *, window: str | Sequence[float] | None = None) -> Tensor:
    """The image as float32 (C, H, W) in [0, 1], at its own size. `window` is (centre, width), in its own units."""
    chosen = None if window is None else Window.read(window)
    return to_unit(torch.from_numpy(decode(read_bytes(Path(path), MOST_BYTES), str(path), None, chosen).picture.copy()))


def to_unit(pixels: Tensor) -> Tensor:
    """Scale by the type's range, never by the picture's own."""
    return pixels.to(torch.float32).div_(torch.iinfo(pixels.dtype).max)


def decode(content: bytes, name: str, size: int | None, window: Window | None) -> Decoded:
    """With `size`, a large JPEG is decoded at a fraction of its resolution, but at least twice `size`."""
    try:
        if is_dicom(content[:HEAD]):
            from medrobust.data.images.dicom import decode_dicom

            pixels, patient = decode_dicom(content, window)
            return Decoded(_as_picture(pixels), patient)
        if is_volume(content[:HEAD], name):
            raise ValueError("it is a volume; save each slice as its own image")
        pixels = _raster(content, size)
    except UnidentifiedImageError:
        cause = "the file is empty" if not content else "not a PNG, JPEG, TIFF, BMP or DICOM image"
        raise InputError(f"{name}: {cause}.") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: {str(error).rstrip('.')}.") from error
    return Decoded(from_array(pixels, name, window))


def _raster(content: bytes, size: int | None) -> NDArray[Any]:
    with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        require_few_pixels(image.height, image.width)
        # A camera's JPEG may carry a preview, which Pillow counts as a frame.
        if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:
            raise ValueError(f"it holds {frames} frames; save each as its own image")
        if size:
            image.draft(None, (2 * size, 2 * size))
        is_deep_colour = bool(image.tile) and _DEEP_COLOUR.search(str(image.tile[0].args))
        is_negative = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO
        ImageOps.exif_transpose(image, in_place=True)
        if is_deep_colour:
            return _deep_colour(np.asarray(image), content)
        if image.mode.startswith("I") or image.mode == "F":
            pixels = np.asarray(image)
            return ~pixels if is_negative and pixels.dtype.kind == "u" else pixels  # Pillow inverts only 8 bits
        if image.has_transparency_data:
            return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")))[
                ..., :3
            ]
        return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def _deep_colour(high: NDArray[Any], content: bytes) -> NDArray[Any]:
    """Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it gives the low one."""

    def swapped(mode: object) -> Any:
        return mode[:-1] + ("L" if mode[-1] == "B" else "B") if isinstance(mode, str) and ";16" in mode else mode

    with Image.open(io.BytesIO(content)) as image:
        image.tile = [
            tile._replace(args=tuple(map(swapped, tile.args)) if isinstance(tile.args, tuple) else swapped(tile.args))
            for tile in image.tile
        ]
        ImageOps.exif_transpose(image, in_place=True)
        pixels = high.astype(np.uint16) << 8 | np.asarray(image)
        opacity = pixels[..., 3:] / 65535 if image.mode == "RGBA" else 1
        return np.asarray(np.rint(pixels[..., :3] * opacity), np.uint16)


def from_array(pixels: NDArray[Any], name: str, window: Window | None) -> Picture:
    """`pixels` is (H, W), (H, W, 1) or (H, W, 3). A window leaves 8-bit images alone, since they are already shades."""
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise InputError(f"{name}: floating-point pixels must be finite.")
    if pixels.dtype == np.uint8:
        return _as_picture(pixels)
    if window and pixels.dtype.kind in "fiu":
        return _as_picture(shaded(pixels, partial(through, window)))
    if pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        return _as_picture(np.rint(pixels.astype(np.float32) * 65535).astype(np.uint16))
    if pixels.dtype.kind != "u" or pixels.dtype.itemsize != 2:
        raise InputError(
            f"{name}: its {pixels.dtype} pixels have no known range. Floating-point ones may lie in [0, 1]. "
            "Otherwise give the range with --window CENTRE,WIDTH."
        )
    if 0 < pixels.max() < 4096:
        raise InputError(
            f"{name}: a 16-bit image whose brightest pixel is {pixels.max()}. It probably holds 8 to 12 bits, "
            "and does not say which. Give the range with --window, which for 12 bits is 2047.5,4095."
        )
    return _as_picture(pixels.astype(np.uint16))


def _as_picture(pixels: NDArray[Any]) -> Picture:
    picture = np.atleast_3d(pixels).transpose(2, 0, 1)
    # A glance at a few rows settles most colour pictures.
    is_grey = all((part[0] == part[1:]).all() for part in (picture[:, ::32], picture))
    return picture[:1] if is_grey else picture


def prepare(picture: Picture, size: int, *, grey: bool) -> Picture:
    """Resize to a square, keeping the bit depth. The whole picture stays in view: nothing is cropped."""
    if grey and len(picture) == 3:
        picture = np.rint(luma(picture)).astype(picture.dtype)[None]
    if picture.shape[1:] != (size, size):
        if len(picture) == 3 and picture.dtype == np.uint8:
            return np.ascontiguousarray(resized(picture.transpose(1, 2, 0), size).transpose(2, 0, 1))
        channels = [resized(channel, size) for channel in picture]
        picture = np.stack(channels) if picture.dtype == np.uint8 else np.rint(channels).astype(picture.dtype)
    return np.ascontiguousarray(picture)


def luma(picture: Picture) -> NDArray[Any]:
    return np.einsum("c,chw->hw", _LUMA, picture) if len(picture) == 3 else picture[0]  # type: ignore[no-any-return]


def resized(pixels: NDArray[Any], size: int) -> NDArray[Any]:
    """Bytes stay bytes. Anything else becomes float32."""
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
