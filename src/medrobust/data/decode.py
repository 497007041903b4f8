"""From a file or an array to the picture that a model sees. Training, audit and prediction all come through here."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from medrobust.errors import InputError

Picture = NDArray[Any]
"""(C, H, W), uint8 or uint16, with C = 1 unless the picture really has colour."""

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

warnings.filterwarnings("ignore", "Corrupt EXIF data", module="PIL")


def read_image(path: str | Path) -> Tensor:
    """The image as float32 (C, H, W) in [0, 1], at its own size."""
    return to_unit(torch.from_numpy(decode(read_bytes(Path(path)), str(path)).copy()))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def to_unit(pixels: Tensor) -> Tensor:
    """Scale by the type's range, never by the picture's own."""
    return pixels.to(torch.float32).div_(torch.iinfo(pixels.dtype).max)


def decode(content: bytes, name: str, size: int | None = None) -> Picture:
    """With `size`, a large JPEG is decoded at a fraction of its resolution, but at least twice `size`."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            # A camera's JPEG may carry a preview, which Pillow counts as a frame.
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it holds several frames; save each as its own image")
            if size:
                image.draft(None, (2 * size, 2 * size))
            pixels = _pixels(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        cause = "the file is empty" if not content else "not a PNG, JPEG, TIFF or BMP image"
        raise InputError(f"{name}: {'DICOM is not supported' if content[128:132] == b'DICM' else cause}.") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: {str(error).rstrip('.')}.") from error
    return from_array(pixels, name)


def _pixels(image: Image.Image) -> NDArray[Any]:
    if image.mode.startswith("I") or image.mode == "F":
        return np.asarray(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def from_array(pixels: NDArray[Any], name: str) -> Picture:
    """`pixels` is (H, W), (H, W, 1) or (H, W, 3)."""
    if pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise InputError(f"{name}: floating-point pixels must be finite and lie in [0, 1].")
        pixels = np.rint(pixels.astype(np.float32) * 65535).astype(np.uint16)
    elif pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        if 0 < pixels.max() < 4096:
            raise InputError(
                f"{name}: a 16-bit image whose brightest pixel is {pixels.max()}. It probably holds 8 to 12 bits, "
                "and does not say which. Scale it to the full 16-bit range."
            )
        pixels = pixels.astype(np.uint16)
    elif pixels.dtype != np.uint8:
        raise InputError(f"{name}: pixels of type {pixels.dtype} have no known range. Use uint8, uint16 or floats.")
    picture = np.atleast_3d(pixels).transpose(2, 0, 1)
    return picture[:1] if all(np.array_equal(picture[0], channel) for channel in picture[1:]) else picture


def prepare(picture: Picture, size: int, *, grey: bool) -> Picture:
    """Resize to a square, keeping the bit depth. The whole picture stays in view: nothing is cropped."""
    if grey and len(picture) == 3:
        picture = np.rint(np.einsum("c,chw->hw", _LUMA, picture)).astype(picture.dtype)[None]
    if picture.shape[1:] != (size, size):
        picture = np.stack([_resize(channel, size) for channel in picture])
    return np.ascontiguousarray(picture)


def _resize(channel: NDArray[Any], size: int) -> NDArray[Any]:
    image = Image.fromarray(channel if channel.dtype == np.uint8 else channel.astype(np.float32))
    resized = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    return resized if channel.dtype == np.uint8 else np.rint(resized).astype(channel.dtype)
