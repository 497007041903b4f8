"""Pictures decoded and resized once, in parallel, into one memory-mapped file."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from numpy.typing import NDArray
from torch import Tensor

from medrobust.data.decode import Picture, decode, from_array, prepare, read_bytes, to_unit
from medrobust.data.digests import digest, picture_digest
from medrobust.data.source import Original, Source
from medrobust.errors import InputError, listing
from medrobust.files import replacing
from medrobust.progress import Progress

_VERSION = 1  # of the decoding and of the layout; raise it when either changes
_INDEX = np.dtype([("end", "i8"), ("channels", "u1"), ("bytes", "u1"), ("original", "S32"), ("picture", "S32")])
_CHUNK = 32

Prepared = tuple[Picture, str, str]


class Store:
    """Each picture keeps its own depth and number of channels, so none depends on the company it is in."""

    def __init__(self, stem: Path, size: int) -> None:
        self.size = size
        self.index: NDArray[Any] = np.load(stem.with_suffix(".npy"))
        self._pixels = np.memmap(stem.with_suffix(".pixels"), np.uint8, "r").view(np.ndarray)
        self._bounds = np.concatenate([[0], self.index["end"]])
        self._dtype = np.uint16 if (self.index["bytes"] == 2).any() else np.uint8
        if self._bounds[-1] != len(self._pixels):
            raise ValueError("the pixel file is cut short")

    @property
    def has_colour(self) -> bool:
        return bool((self.index["channels"] == 3).any())

    def read(self, slots: NDArray[Any], channels: int, device: torch.device) -> Tensor:
        """Float32 images in [0, 1]. They travel to the device as integers."""
        batch = np.empty((len(slots), channels, self.size, self.size), self._dtype)
        for out, slot, depth in zip(batch, slots, self.index["bytes"][slots], strict=True):
            raw = self._pixels[self._bounds[slot] : self._bounds[slot + 1]]
            out[...] = (raw.view(np.uint16) if depth == 2 else raw).reshape(-1, self.size, self.size)
            if depth < batch.itemsize:
                out *= 257
        pixels = torch.from_numpy(batch)
        return to_unit(pixels.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else pixels)


def cache_folder() -> Path:
    return Path(os.environ.get("MEDROBUST_CACHE") or platformdirs.user_cache_dir("medrobust"))


def open_store(source: Source, size: int, *, grey: bool, progress: Progress) -> Store:
    stem = cache_folder() / digest(repr((_VERSION, source.stamp, size, grey)).encode())
    try:
        return Store(stem, size)
    except (FileNotFoundError, ValueError, EOFError):
        _build(stem, source, size, grey, progress)
    return Store(stem, size)


def _build(stem: Path, source: Source, size: int, grey: bool, progress: Progress) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds patients' images
    index = np.empty(len(source.rows), _INDEX)
    problems = []
    # The index is put in place last: it marks the cache as whole.
    with replacing(stem.with_suffix(".npy")) as index_path, replacing(stem.with_suffix(".pixels")) as pixels_path:
        with pixels_path.open("wb") as pixels, progress.task("Decoding images", len(index)) as task:
            for row, result in enumerate(_prepare_all(source, size, grey)):
                if isinstance(result, InputError):
                    problems.append(str(result))
                else:
                    picture, *digests = result
                    pixels.write(picture.data)
                    index[row] = (pixels.tell(), len(picture), picture.itemsize, *digests)
                task.advance()
        if problems:
            raise InputError(listing(f"{len(problems)} of {len(index)} images cannot be read:", problems))
        with index_path.open("wb") as file:
            np.save(file, index)


def _prepare_all(source: Source, size: int, grey: bool) -> Iterator[Prepared | InputError]:
    """In order, with only a few chunks in flight, so that memory does not grow with the data."""

    def work(chunk: list[tuple[Original, str]]) -> list[Prepared | InputError]:
        results: list[Prepared | InputError] = []
        for original, name in chunk:
            try:
                results.append(prepare_original(original, name, size, grey=grey))
            except InputError as error:
                results.append(InputError(str(error)))  # without the traceback, which holds the file's bytes
        return results

    items = zip(source.originals(), source.rows.image, strict=True)
    workers = torch.get_num_threads()
    pending: deque[Future[list[Prepared | InputError]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while chunk := list(islice(items, _CHUNK)):
            pending.append(pool.submit(work, chunk))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def prepare_original(original: Original, name: str, size: int, *, grey: bool) -> Prepared:
    """The picture, a digest of the original, and a digest of the picture."""
    if isinstance(original, Path):
        content = read_bytes(original)
        picture = decode(content, str(original), size)
    else:
        content, picture = original.tobytes(), from_array(original, name)
    picture = prepare(picture, size, grey=grey)
    return picture, digest(content), picture_digest(picture)
