"""A DICOM file's one frame, as a viewer would first show it. PS3.3 C.11 of the standard has the steps."""

import io
import struct
import zlib
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import encaps, uid
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import pixel_array

from medrobust.data.images.formats import MOST_BYTES, require_few_pixels
from medrobust.data.images.windowing import to_grey_levels
from medrobust.data.options import Window

_HOUNSFIELD = Window(1023.5, 4095)
_J2K = b"\xff\x4f\xff\x51"


def decode_dicom(content: bytes, window: Window | None) -> tuple[NDArray[Any], str]:
    """(H, W) or (H, W, 3) as uint8 or uint16, and the patient's ID. Raises ValueError with the cause."""
    try:
        _require_bounded_inflation(content)
        file = pydicom.dcmread(io.BytesIO(content), force=True)
        _require_one_frame(file)
        if "TransferSyntaxUID" not in file.file_meta:
            is_implicit, is_little_endian = file.original_encoding
            explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
            file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
        return _render(file, _stored_pixels(file), window), str(file.get("PatientID") or "").strip()
    except MemoryError:
        raise
    except Exception as error:  # pydicom and its decoders have no common error
        raise ValueError(f"the DICOM file cannot be used: {' '.join(str(error).split())[:200]}") from error


def _require_bounded_inflation(content: bytes) -> None:
    """pydicom inflates a deflated file whole, however large it turns out."""
    if uid.DeflatedExplicitVRLittleEndian.encode() in content[:1024]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        rest, size = content[144 + int.from_bytes(content[140:144], "little") :], 0
        while rest and not inflater.eof and size <= MOST_BYTES:
            size, rest = size + len(inflater.decompress(rest, 2**24)), inflater.unconsumed_tail
        if size > MOST_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MOST_BYTES >> 20} MB")


def _require_one_frame(file: pydicom.Dataset) -> None:
    if not any(name in file for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")) or "Rows" not in file:
        raise ValueError("it holds no pixel data")
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it holds {frames} frames; save each as its own image")
    require_few_pixels(file.Rows, file.Columns)
    # A compressed frame states a size of its own, and its decoder allocates by that.
    is_jpeg_2000 = file.file_meta.get("TransferSyntaxUID") in uid.JPEG2000TransferSyntaxes
    if is_jpeg_2000 and (start := file.PixelData.find(_J2K)) >= 0:
        require_few_pixels(*struct.unpack_from(">II", file.PixelData, start + 8))


def _stored_pixels(file: pydicom.Dataset) -> NDArray[Any]:
    """YBR comes out as RGB."""
    if file.file_meta.TransferSyntaxUID != uid.JPEGExtended12Bit or file.BitsStored <= 8:
        return pixel_array(file, index=0)
    # The only one of pydicom's decoders that reads 12-bit JPEG is under the GPL.
    from imagecodecs import jpeg8_decode

    out = np.empty((file.Rows, file.Columns, 3) if file.SamplesPerPixel == 3 else (file.Rows, file.Columns), np.uint16)
    return jpeg8_decode(encaps.get_frame(file.PixelData, 0, number_of_frames=1), out=out)


def _render(file: pydicom.Dataset, stored: NDArray[Any], window: Window | None) -> NDArray[Any]:
    padding = _padding(file, stored)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, file)[..., :3]
        colours[padding] = 0
        # A table of 8-bit colours is often kept in 16-bit words.
        return colours.astype(np.uint8) if file.RedPaletteColorLookupTableDescriptor[2] == 8 else colours
    if stored.ndim == 3:
        top = 2**file.BitsStored - 1
        shown = (
            stored if top == 255 and stored.dtype == np.uint8 else to_grey_levels(stored, lambda values: values / top)
        )
    else:
        if stored.dtype.kind == "f" and padding.any():  # it may be NaN, or lie outside the range that is checked
            stored = np.where(padding, 0 if padding.all() else stored[~padding][0], stored)
        # Not pydicom's grey LUT functions: they misplace a table that starts below zero in an implicit VR, wrap round
        # an 8-bit table of over 256 entries, fail on packed 8-bit tables, floats, a width under 1 and enhanced files'
        # windows, and stretch a presentation table over the image's own range.
        shown = to_grey_levels(stored, lambda v: _presentation_lut(file, _modality_and_voi(file, v, window).clip(0, 1)))
        shown[padding] = 0
    # An 8-bit file that went through unchanged keeps its own grey levels.
    is_8_bit = shown.dtype == np.uint16 and stored.dtype.itemsize == 1 and not (shown % 257).any()
    return (shown // 257).astype(np.uint8) if is_8_bit else shown


def _padding(file: pydicom.Dataset, stored: NDArray[Any]) -> NDArray[Any]:
    """A mask of the pixels that are no part of the image, and are shown black (C.7.5.1.1.2)."""
    kind = next(kind for kind in ("", "Float", "DoubleFloat") if f"{kind}PixelData" in file)
    ends = [file.get(f"{kind}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if ends[0] is None or stored.ndim == 3:
        return np.zeros(stored.shape[:2], bool)
    limits = [
        end if kind else _as_16_bits(end, signed=file.PixelRepresentation == 1) for end in ends if end is not None
    ]
    if np.isnan(limits).any():
        return np.asarray(np.isnan(stored))
    return np.asarray((stored >= min(limits)) & (stored <= max(limits)))


def _presentation_lut(file: pydicom.Dataset, brightness: NDArray[Any]) -> NDArray[Any]:
    """A presentation table spans the whole range of brightness, and its entries are final (C.11.6.1)."""
    if file.get("PresentationLUTSequence"):
        entries, top = _lut_entries(file.PresentationLUTSequence[0], file)
        return np.asarray(entries[np.rint(brightness * (len(entries) - 1)).astype(int)] / top)
    if file.PhotometricInterpretation == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE":
        return np.asarray(1 - brightness)
    return brightness


def _modality_and_voi(file: pydicom.Dataset, stored: NDArray[Any], window: Window | None) -> NDArray[Any]:
    """Stored values through the modality LUT or rescale, and then the VOI LUT or window, to about [0, 1]."""
    scale, span = _functional_group(file, "PixelValueTransformationSequence"), _stored_range(file)
    voi = _functional_group(file, "FrameVOILUTSequence")
    if has_modality_lut := bool(scale.get("ModalityLUTSequence")):
        values, top = _apply_lut(scale.ModalityLUTSequence[0], stored, span, file)
        span = np.array([0, top])
    else:
        slope, intercept = float(scale.get("RescaleSlope") or 1), float(scale.get("RescaleIntercept") or 0)
        values, span = stored * slope + intercept, np.sort(span * slope + intercept)
    if window:
        return window.apply(values)
    if voi.get("VOILUTSequence"):
        return np.asarray(np.divide(*_apply_lut(voi.VOILUTSequence[0], values, span, file)))
    centre, width = (np.ravel(voi.get(name))[0] for name in ("WindowCenter", "WindowWidth"))
    if centre not in (None, "") and width not in (None, "") and float(width) > 0:
        return _voi_window(values, float(centre), float(width), voi.get("VOILUTFunction"))
    if has_modality_lut:
        return np.asarray(values / top)
    if file.get("Modality") == "CT" and file.BitsAllocated > 8:
        return _HOUNSFIELD.apply(values)  # so that a tissue has one grey level, however the scanner stores it
    if "PixelData" not in file:
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its floating-point pixels have no known range; give one with --window")
        return values
    return np.asarray((values - span[0]) / (span[1] - span[0]))


def _stored_range(file: pydicom.Dataset) -> NDArray[Any]:
    """The lowest and the highest value that a pixel could have."""
    if "PixelData" not in file:
        return np.array([-np.inf, np.inf])
    lowest = -(2 ** (file.BitsStored - 1)) * file.PixelRepresentation
    return np.array([lowest, lowest + 2**file.BitsStored - 1], np.float64)


def _voi_window(values: NDArray[Any], centre: float, width: float, function: str | None) -> NDArray[Any]:
    if function == "SIGMOID":
        return np.asarray(0.5 + 0.5 * np.tanh(2 * (values - centre) / width))
    is_exact = function == "LINEAR_EXACT" or width < 1
    return (Window(centre, width) if is_exact else Window(centre - 0.5, max(width - 1, 1e-9))).apply(values)


def _apply_lut(
    item: pydicom.Dataset, values: NDArray[Any], span: NDArray[Any], file: pydicom.Dataset
) -> tuple[NDArray[Any], int]:
    """The table's entries for these values, which could lie anywhere in `span`, and its highest possible entry."""
    entries, top = _lut_entries(item, file)
    # The first value mapped is signed if the table's input can be negative (C.11.1.1.1, C.11.2.1.1). An implicit
    # VR does not say so, and an explicit one that puts the table out of the input's reach was converted wrongly.
    first = item.LUTDescriptor[1]
    if file.file_meta.TransferSyntaxUID.is_implicit_VR or first > span[1] or first + len(entries) <= span[0]:
        first = _as_16_bits(first, signed=span[0] < 0)
    return entries[np.rint(values - first).clip(0, len(entries) - 1).astype(int)], top


def _lut_entries(item: pydicom.Dataset, file: pydicom.Dataset) -> tuple[NDArray[Any], int]:
    """A table's entries, and the highest that it could hold."""
    count, entries = _as_16_bits(item.LUTDescriptor[0], signed=False) or 65536, item.LUTData
    if isinstance(entries, bytes):
        word = "<u2" if file.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, "u1" if len(entries) < 2 * count else word)
    return np.asarray(entries, np.float64).reshape(-1)[:count], 2 ** item.LUTDescriptor[2] - 1


def _as_16_bits(value: int, *, signed: bool) -> int:
    """The same 16 bits, read with a sign or without."""
    return (value + 32768) % 65536 - 32768 if signed else value % 65536


def _functional_group(file: pydicom.Dataset, sequence: str) -> pydicom.Dataset:
    """An enhanced file keeps in a functional group what others keep at the top."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if file.get(groups) and (found := file[groups][0].get(sequence)):
            return found[0]  # type: ignore[no-any-return]
    return file
