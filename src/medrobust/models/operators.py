"""Naming the PyTorch functions that a model calls."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

# These only move the elements of their first argument about.
MOVES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "T", "mT"),
    *("contiguous", "clone", "getitem", "narrow", "select", "expand", "repeat", "flip", "roll", "movedim"),
    *("chunk", "split", "unbind", "index_select", "pixel_shuffle", "pixel_unshuffle"),
}
# These keep its values, unless the result is of a narrower type.
CASTS = {"to", "float", "double", "type_as", "detach", "cpu"}
JOINS = {"cat", "concat", "concatenate"}
# These read its description, never its values.
DESCRIPTIONS = {
    *("shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "stride", "is_contiguous"),
    *("is_floating_point", "is_cuda", "is_nested", "is_inference", "requires_grad", "hash", "version"),
    *("new_tensor", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"),
}


def operator_name(func: Any) -> str:
    """`relu` for relu and relu_, `add` for __add__, and `shape` for the getter of that attribute.

    A function from outside PyTorch keeps its full name, so that it cannot pass for its namesake.
    """
    name = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":
        return str(getattr(func.__self__, "fget", func.__self__).__name__).strip("_")
    module = getattr(func, "__module__", None) or "torch"  # a method of Tensor has none
    is_custom = module.startswith("torch._ops.") and module != "torch._ops.aten"
    if is_custom or module.partition(".")[0] != "torch":
        return f"{module.removeprefix('torch._ops.')}.{name}"
    return "float()" if name == "__float__" else name.strip("_").removeprefix("special_")


def tensors_in(nested: Any) -> Iterator[Tensor]:
    """The tensors among a function's arguments or results."""
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from tensors_in(item)
