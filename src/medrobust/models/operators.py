"""Naming the PyTorch functions that a model calls."""

from typing import Any


def operator_name(func: Any) -> str:
    """`relu` for relu and relu_, `add` for __add__, and `shape` for the getter of that attribute."""
    name = str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)
    return "float()" if name == "__float__" else name.strip("_")
