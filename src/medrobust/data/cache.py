"""Pictures decoded and resized once, in parallel, into one memory-mapped file."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs
import torch
from numpy.typing import NDArray
from torch import Tensor

from medrobust.data.copies import THUMBNAIL, copy_numbers, thumbnail
from medrobust.data.decode import Decoded, Picture, decode, from_array, prepare, to_unit
from medrobust.data.digests import digest, picture_digest
from medrobust.data.formats import MOST_BYTES, read_bytes
from medrobust.data.options import Window
from medrobust.data.source import Original, Source
from medrobust.errors import InputError
from medrobust.files import read_json, replacing, write_json
from medrobust.progress import Progress

_VERSION = 2  # of the decoding and of the layout; raise it when either changes
_INDEX = np.dtype(
    [("end", "i8"), ("channels", "u1"), ("bytes", "u1"), ("original", "S32"), ("picture", "S32"), ("copy", "i8")]
)
_CHUNK = 16
_THUMBNAIL_FROM = 128  # a picture of this size stands for its original


class Preparation(NamedTuple):
    """Everything that turns an original into what a model sees."""

    size: int
    grey: bool
    window: Window | None = None


class Prepared(NamedTuple):
    picture: Picture
    original_digest: str
    picture_digest: str
    thumbnail: tuple[NDArray[Any], float]
    patient: str


class Store:
    """Each picture keeps its own depth and number of channels, so none depends on the company it is in."""

    def __init__(self, stem: Path, preparation: Preparation) -> None:
        self.size, self.window = preparation.size, preparation.window
        self.index: NDArray[Any] = np.load(stem.with_suffix(".npy"))
        self.thumbnails = np.memmap(stem.with_suffix(".thumbnails"), THUMBNAIL, "r")
        notes = read_json(stem.with_suffix(".json"))
        self.patients: list[str] = notes["patients"]
        self.problems: dict[int, str] = dict(notes["problems"])
        """Why each slot that has no picture could not be read."""
        self._pixels = np.memmap(stem.with_suffix(".pixels"), np.uint8, "r").view(np.ndarray)
        self._bounds = np.concatenate([[0], self.index["end"]])
        self._dtype = np.uint16 if (self.index["bytes"] == 2).any() else np.uint8
        if self._bounds[-1] + 1 != len(self._pixels) or len(self.thumbnails) != len(self.index):
            raise ValueError("a file is cut short")

    @property
    def has_colour(self) -> bool:
        return bool((self.index["channels"] == 3).any())

    def read(self, slots: NDArray[Any], channels: int, device: torch.device) -> Tensor:
        """Float32 images in [0, 1]. They travel to a GPU as integers."""
        # NumPy asks for huge pages, which spares a large batch most of its page faults.
        batch = np.empty(
            (len(slots), channels, self.size, self.size), np.float32 if device.type == "cpu" else self._dtype
        )
        for out, slot, depth in zip(batch, slots, self.index["bytes"][slots], strict=True):
            raw = self._pixels[self._bounds[slot] : self._bounds[slot + 1]]
            picture = (raw.view(np.uint16) if depth == 2 else raw).reshape(-1, self.size, self.size)
            if device.type == "cpu":
                np.divide(picture, np.float32(2 ** (8 * int(depth)) - 1), out=out)
            else:
                np.multiply(picture, self._dtype(257 if depth < batch.itemsize else 1), out=out)
        pixels = torch.from_numpy(batch)
        return pixels if device.type == "cpu" else to_unit(pixels.pin_memory().to(device, non_blocking=True))


def cache_folder() -> Path:
    return Path(os.environ.get("MEDROBUST_CACHE") or platformdirs.user_cache_dir("medrobust"))


def open_store(source: Source, preparation: Preparation, progress: Progress) -> Store:
    stem = cache_folder() / digest(repr((_VERSION, source.stamp, preparation)).encode())
    try:
        store = Store(stem, preparation)
        if not _can_now_be_read(source, store, preparation):
            return store
    except (FileNotFoundError, ValueError, EOFError):
        pass
    _build(stem, source, preparation, progress)
    return Store(stem, preparation)


def _can_now_be_read(source: Source, store: Store, preparation: Preparation) -> bool:
    """A read can fail for a passing reason, such as a network drive that was away."""
    if not store.problems:
        return False
    failed = ((original, "") for slot, original in enumerate(source.originals()) if slot in store.problems)
    return any(isinstance(result, Prepared) for result in _prepare_all(failed, preparation))


def _build(stem: Path, source: Source, preparation: Preparation, progress: Progress) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds patients' images
    index, patients, problems = np.zeros(len(source.rows), _INDEX), [""] * len(source.rows), []
    with (
        replacing(stem.with_suffix(".npy")) as index_path,  # put in place last: it marks the cache as whole
        replacing(stem.with_suffix(".pixels")) as pixels_path,
        replacing(stem.with_suffix(".thumbnails")) as thumbnails_path,
        pixels_path.open("wb") as pixels,
        thumbnails_path.open("wb") as thumbnails,
        progress.task("Decoding images", len(index)) as task,
    ):
        items = zip(source.originals(), source.rows.image, strict=True)
        for slot, result in enumerate(_prepare_all(items, preparation)):
            if isinstance(result, str):
                problems.append((slot, result))
                index[slot]["end"] = pixels.tell()
            else:
                picture, original, own, _, patients[slot] = result
                pixels.write(picture.data)
                index[slot] = (pixels.tell(), len(picture), picture.itemsize, original, own, 0)
            thumbnails.write(np.array(0 if isinstance(result, str) else result.thumbnail, THUMBNAIL).data)
            task.advance()
        pixels.write(b"\0")  # an empty file cannot be mapped
        thumbnails.flush()
        index["copy"] = copy_numbers(np.memmap(thumbnails_path, THUMBNAIL, "r"))
        write_json(stem.with_suffix(".json"), {"patients": patients, "problems": problems})
        with index_path.open("wb") as file:
            np.save(file, index)


def _prepare_all(items: Iterator[tuple[Original, str]], preparation: Preparation) -> Iterator[Prepared | str]:
    """In order, with only a few chunks in flight, so that memory does not grow with the data. Text is a problem."""

    def attempt(original: Original, name: str) -> Prepared | str:
        try:
            return prepare_original(original, name, preparation)
        except InputError as error:
            return str(error)

    def work(chunk: list[tuple[Original, str]]) -> list[Prepared | str]:
        return [attempt(*item) for item in chunk]

    workers = torch.get_num_threads()
    pending: deque[Future[list[Prepared | str]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while chunk := list(islice(items, _CHUNK)):
            if not isinstance(chunk[0][0], Path) and chunk[0][0].size < 2**14:  # threads would only wait for each other
                pending.append(done := Future[list[Prepared | str]]())
                done.set_result(work(chunk))
            else:
                pending.append(pool.submit(work, chunk))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def prepare_original(original: Original, name: str, preparation: Preparation) -> Prepared:
    size, grey, window = preparation
    if isinstance(original, Path):
        content = read_bytes(original, MOST_BYTES)
        whole, patient = decode(content, str(original), size, window)
    else:
        content, (whole, patient) = original.tobytes(), Decoded(from_array(original, name, window))
    picture, side = prepare(whole, size, grey=grey), min(whole.shape[1:])
    small = thumbnail(picture if side > size >= _THUMBNAIL_FROM else whole, side)
    return Prepared(picture, digest(content), picture_digest(picture), small, patient)
