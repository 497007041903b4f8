"""What a model remembers from one call to the next, outside the values of its tensors."""

import random
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from medrobust.bounds.graph.dispatch import memory

_DEPTH = 4  # of containers, objects and closures within an attribute
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)

State = dict[tuple[str, ...], object]


def random_state() -> str:
    """Of Python's and NumPy's global generators."""
    _, keys, *position = np.random.get_state()
    return repr((random.getstate(), np.asarray(keys).tobytes(), position))


def state_of(model: nn.Module) -> State:
    """Each attribute's tensors, and the text of its plain values, by the path to them."""
    state: State = {}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            state.update(_leaves((f"{prefix}.{name}".lstrip("."),), value))
    return state


def changed_attribute(before: State, after: State, read: Collection[int]) -> str | None:
    """A tensor may be replaced if its memory was not `read`, as with features kept for a saliency map."""
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            has_changed = old is not new and (memory(old) in read or old.shape != new.shape)
        else:
            has_changed = type(old) is not type(new) or old != new
        if has_changed:
            return path[0]
    return None


def _leaves(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, _PLAIN):
        yield path, repr(value)
    elif isinstance(value, np.ndarray):
        yield path, value.tobytes()
    elif isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        with suppress(NotImplementedError):  # SystemRandom has no state
            state = value.bit_generator.state if isinstance(value, np.random.Generator) else value.__reduce__()
            yield path, repr(state)
    elif len(path) <= _DEPTH and not isinstance(value, nn.Module | ModuleType | type):
        for key, part in _parts(value):
            yield (*path, str(key)), type(part)
            yield from _leaves((*path, str(key)), part)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | set | deque):
        return list(enumerate(value))
    parts = list(getattr(value, "__dict__", {}).items())
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet bound
                parts.append((name, cell.cell_contents))
    return parts
