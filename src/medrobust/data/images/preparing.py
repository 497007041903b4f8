"""Turning originals into the pictures that a model sees, in parallel."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from medrobust.data.dedup import thumbnail
from medrobust.data.digests import digest, picture_digest
from medrobust.data.images.decode import Picture, decode, from_array, prepare
from medrobust.data.images.formats import MOST_BYTES, read_bytes
from medrobust.data.options import Window
from medrobust.data.sources.base import Original
from medrobust.errors import InputError

_CHUNK = 16
_THUMBNAIL_FROM = 128  # from this size up, the thumbnail is made of the resized picture, which is faster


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


def prepare_all(items: Iterator[tuple[Original, str]], preparation: Preparation) -> Iterator[Prepared | str]:
    """For each (original, name) in order, the prepared picture, or a message that says why it cannot be read.

    Only a few chunks are in flight, so that memory does not grow with the data.
    """

    def work(chunk: list[tuple[Original, str]]) -> list[Prepared | str]:
        return [_prepare(original, name, preparation) for original, name in chunk]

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


def _prepare(original: Original, name: str, preparation: Preparation) -> Prepared | str:
    size, grey, window = preparation
    try:
        if isinstance(original, Path):
            content = read_bytes(original, MOST_BYTES)
            whole, patient = decode(content, str(original), size, window)
        else:
            content, whole, patient = original.tobytes(), from_array(original, name, window), ""
    except InputError as error:
        return str(error)
    picture, side = prepare(whole, size, grey=grey), min(whole.shape[1:])
    small = thumbnail(picture if side > size >= _THUMBNAIL_FROM else whole, side)
    return Prepared(picture, digest(content), picture_digest(picture), small, patient)
