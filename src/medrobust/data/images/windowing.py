"""Windowing: from stored values to grey levels, by a stated range and never by the image's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def to_grey_levels(pixels: NDArray[Any], transform: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[np.uint16]:
    """Apply `transform`, clip to [0, 1] and round to 16 bits.

    Integers of up to 16 bits go through a lookup table, which is much faster than arithmetic on every pixel.
    """
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise ValueError("some of its pixels are not finite numbers")

    def levels(values: NDArray[Any]) -> NDArray[np.uint16]:
        return np.asarray(np.rint(65535 * transform(values).clip(0, 1)), np.uint16)

    if pixels.dtype.kind not in "iu" or pixels.dtype.itemsize > 2 or pixels.size < 2**16:
        return levels(pixels.astype(np.float64))
    unsigned = pixels.dtype.str.replace("i", "u")
    every = np.arange(2 ** (8 * pixels.dtype.itemsize)).astype(unsigned).view(pixels.dtype)
    return np.asarray(levels(every.astype(np.float64))[pixels.view(unsigned)])
