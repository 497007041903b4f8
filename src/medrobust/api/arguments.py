"""The several ways in which users may write an argument."""

from collections.abc import Iterable, Sequence

import torch

from medrobust.data.dataset import Dataset
from medrobust.errors import InputError
from medrobust.threats import parse_eps

Eps = float | str
Device = str | torch.device | None


def require_dataset(data: Dataset) -> Dataset:
    if not isinstance(data, Dataset):
        raise InputError("Training data must come from load_dataset. For tensors, use an objective in your own loop.")
    return data


def eps_list(eps: Eps | Iterable[Eps]) -> list[float]:
    values = names(eps) if isinstance(eps, str) else eps if isinstance(eps, Iterable) else [eps]
    return [parse_eps(value) for value in values]


def names(given: str | Iterable[str]) -> list[str]:
    return [text for name in (given.split(",") if isinstance(given, str) else given) if (text := str(name).strip())]


def each(texts: str | Sequence[str] | None) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts or ())


def class_name(label: str | int | None) -> str | None:
    return None if label is None else str(label)
