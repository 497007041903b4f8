"""Finding the sets of weights in someone else's checkpoint."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from medrobust.data.images.formats import read_bytes
from medrobust.errors import InputError

Weights = dict[str, Tensor]
TOP = "top"
"""The name of the set that lies under no key and no prefix."""

# A Lightning module keeps these beside its network. They play no part in a prediction.
_BYSTANDERS = ("loss", "criterion", "metric", "n_averaged")
_AVERAGED = re.compile(r"ema(?![a-z])|(?<![a-z])(ema|swa)|(?<!n_)averag|shadow|polyak", re.IGNORECASE)


class Checkpoint:
    """A set of weights is named by the keys and the prefix that it lies under, as in `state_dict.ema.module`."""

    def __init__(self, path: Path) -> None:
        content = read_bytes(path)
        try:
            stored = load(content) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, SafetensorError) as error:
            raise InputError(
                f"{path} is damaged, or holds Python objects, which are never loaded since they can run code. "
                "Save the weights alone, with torch.save(model.state_dict(), path)."
            ) from error
        self._holders = dict(_holders(stored, ""))
        if not self._holders:
            raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")

    @property
    def tensors(self) -> Weights:
        return {holder + name: tensor for holder, weights in self._holders.items() for name, tensor in weights.items()}

    def sets_for(self, expected: Mapping[str, Tensor]) -> dict[str, Weights]:
        """Those that have every expected name, or else the nearest one, so that loading it says what is wrong.

        Each is without its prefix, and with any other tensors beside it that nothing accounts for.
        """
        names = [name for name in expected if not name.endswith("num_batches_tracked")]
        found = {
            (holder, prefix): sum(prefix + name in weights for name in names)
            for holder, weights in self._holders.items()
            for prefix in ["", *(key.removesuffix(names[0]) for key in weights if key.endswith(f".{names[0]}"))]
        }
        places = [place for place, count in found.items() if count == len(names)] or [max(found, key=found.__getitem__)]
        sets = {}
        for holder, prefix in places:
            others = tuple(other for at, other in places if at == holder and other != prefix)
            sets[(holder + prefix).removesuffix(".") or TOP] = {
                # A layer outside the prefix must not stand in for the network's own layer of that name.
                name.removeprefix(prefix) if name.startswith(prefix) else f"{name}, beside {prefix}*": tensor
                for name, tensor in self._holders[holder].items()
                if _belongs(name, prefix, others, expected)
            }
        return sets

    def averaged_beside(self, chosen: str) -> str | None:
        """Where the file has what is named like averaged weights, outside the chosen set."""
        for name, tensor in self.tensors.items():
            if tensor.dim() and (match := _AVERAGED.search(name)):
                place = name[: match.end()] + name[match.end() :].partition(".")[0]
                if not f"{chosen}.".startswith(f"{place}."):
                    return place
        return None


def _belongs(name: str, prefix: str, other_prefixes: tuple[str, ...], expected: Mapping[str, Tensor]) -> bool:
    if name.startswith(prefix) and name.removeprefix(prefix) in expected:
        return True
    own = len(prefix) if name.startswith(prefix) else -1
    if any(name.startswith(other) and len(other) > own and (other or name in expected) for other in other_prefixes):
        return False
    is_averaged = _AVERAGED.search(name.removeprefix(prefix).partition(".")[0]) or name.endswith("n_averaged")
    return not is_averaged and not any(word in name.partition(".")[0] for word in _BYSTANDERS)


def _holders(stored: Any, place: str) -> Iterator[tuple[str, Weights]]:
    """Every dictionary or list that has tensors in it, at any depth."""
    if isinstance(stored, list | tuple):
        stored = dict(enumerate(stored))
    if isinstance(stored, Mapping):
        if weights := {str(name): value for name, value in stored.items() if isinstance(value, Tensor)}:
            yield place, weights
        for key, value in stored.items():
            yield from _holders(value, f"{place}{key}.")
