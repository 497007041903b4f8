"""Finding a model's final activation: whether its output is just its last softmax or sigmoid, by tracing from there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from medrobust.models.margin import class_scores
from medrobust.models.operators import CASTS, DESCRIPTIONS, JOINS, MOVES, operator_name, tensors_in

FINAL_ACTIVATIONS = {"softmax", "log_softmax", "sigmoid", "expit"}
# These hand out a tensor's memory, which can then change without a new version.
_ESCAPES = {"data", "set", "numpy", "array", "dlpack", "data_ptr", "storage", "untyped_storage"}


@dataclass(frozen=True)
class TracedActivation:
    """How a model's outputs follow from what enters one softmax or sigmoid."""

    number: int
    """Which of the model's softmaxes and sigmoids, counted from 1."""
    is_softmax: bool
    width: int
    """How many numbers enter it for an image."""
    columns: tuple[int, ...]
    """For each output, which probability p it is, counted from 1. A negative number stands for 1 − p."""
    is_log: bool

    @property
    def sums_to_one(self) -> bool:
        if self.is_softmax:
            return len(self.columns) > 1
        return self.width == 1 and sorted(self.columns) == [-1, 1]

    @property
    def name(self) -> str | None:
        """Either "softmax" or "sigmoid". None for log probabilities, which serve as logits themselves."""
        if self.is_log:
            return None
        return "softmax" if self.sums_to_one else "sigmoid"

    def logits(self, pre_activation: Tensor) -> Tensor:
        """One for each output, from the (N, width) numbers that enter."""
        if self.columns == tuple(range(1, self.width + 1)):
            return pre_activation
        if self.sums_to_one and not self.is_softmax:
            return class_scores(pre_activation) if self.columns[0] < 0 else class_scores(pre_activation).flip(1)
        parts = [pre_activation[:, c - 1 : c] if c > 0 else -pre_activation[:, -c - 1 : -c] for c in self.columns]
        if self.is_softmax and len(parts) == 1:
            other = 2 - self.columns[0]
            return parts[0] - pre_activation[:, other : other + 1]
        return torch.cat(parts, 1)


class _Provenance(NamedTuple):
    tensor: Tensor
    """Held, so that its id is not reused."""
    version: int
    indices: Tensor
    """Shaped like the tensor: each element's index in the activation's output, from 1, and negative for 1 − p."""
    is_log: bool


class ActivationTracer(TorchFunctionMode):
    """Follows the result of the last softmax or sigmoid, or of number `only`, through one pass over `count` images.

    Moves of data, joins, `1 − p`, log and exp are followed. Any other work ends the trace.
    """

    def __init__(self, count: int, only: int | None = None, *, traces_output: bool = True) -> None:
        super().__init__()
        self._count, self._only, self._traces_output = count, only, traces_output
        self._traces: dict[int, _Provenance] = {}
        self._source = 0, False, 0
        self.calls = 0
        self.pre_activation: Tensor | None = None
        """The input of activation number `only`."""

    def result(self, returned: Tensor) -> TracedActivation | None:
        """None unless the logits before the activation make the same decisions as `returned`, at every threshold."""
        trace = self._trace(returned)
        if trace is None or not trace.indices.numel() or trace.indices.numel() % self._count:
            return None
        number, is_softmax, width = self._source
        indices = trace.indices.reshape(self._count, -1)
        columns = indices[0].tolist()
        own_row = indices[0] + indices[0].sign() * width * torch.arange(self._count, device="cpu")[:, None]
        if max(map(abs, columns)) > width or not torch.equal(indices, own_row):
            return None
        if is_softmax and width == 2:
            columns = [column % 3 for column in columns]  # 1 − p is the other class's
        is_whole = sorted(columns) == list(range(1, width + 1)) and width > 1
        if is_softmax and not is_whole and (width, len(columns)) != (2, 1):
            return None
        found = TracedActivation(number, is_softmax, width, tuple(columns), trace.is_log)
        return None if found.is_log and not found.sums_to_one else found

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if name in FINAL_ACTIVATIONS:
            self.calls += 1
            if self._only in (None, self.calls):
                return self._start(func, name, args, kwargs)
        touched = [t for t in tensors_in([args, kwargs]) if id(t) in self._traces] if self._traces else []
        if not touched or name in DESCRIPTIONS:
            return func(*args, **kwargs)

        indices, is_log = self._step(func, name, args, kwargs)
        output = func(*args, **kwargs)
        if indices:
            self._record(output, indices, is_log, touched[0].dtype)
        elif name in _ESCAPES or any(tensor.is_inference() for tensor in touched):  # those have no version
            self._traces.clear()
        return output

    def _start(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pre_activation, is_softmax = args[0] if args else kwargs["input"], name.endswith("softmax")
        if self._only:
            self.pre_activation = pre_activation.clone()  # the model may go on to overwrite it
        output = func(*args, **kwargs)
        self._traces.clear()
        if not self._traces_output or not pre_activation.numel() or pre_activation.numel() % self._count:
            return output
        if sum(side > 1 for side in pre_activation.shape) > 2:  # feature maps
            return output
        indices = torch.arange(1, pre_activation.numel() + 1, device="cpu").view(pre_activation.shape)
        rows = indices.view(self._count, -1)
        if is_softmax:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            if dim is None:
                dim = 0 if pre_activation.dim() in (0, 1, 3) else 1  # PyTorch's own choice
            groups = torch.atleast_1d(indices).movedim(dim, -1)
            if not torch.equal(groups.reshape(-1, groups.shape[-1]), rows):
                return output
        self._source = self.calls, is_softmax, rows.shape[1]
        self._record(output, [indices], name == "log_softmax", pre_activation.dtype)
        return output

    def _step(
        self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Tensor], bool]:
        """The indices of each result, or none, and whether the results are logs."""
        if not args or "out" in kwargs:
            return [], False
        if name in ("sub", "rsub") and len(args) == 2 and not kwargs:
            one, p = args if name == "sub" else args[::-1]
            trace = self._trace(p)
            if trace and not trace.is_log and id(one) not in self._traces and bool((torch.as_tensor(one) == 1).all()):
                return [-trace.indices], False
        elif name in JOINS or name == "stack":
            parts = [trace for part in args[0] if (trace := self._trace(part))]
            if len(parts) == len(args[0]) and len({part.is_log for part in parts}) == 1:
                return [func([part.indices for part in parts], *args[1:], **kwargs)], parts[0].is_log
        elif trace := self._trace(args[0]):
            if name in CASTS:
                return [trace.indices], trace.is_log
            if name == ("exp" if trace.is_log else "log"):
                return [trace.indices], not trace.is_log
            if name in MOVES:
                indices = trace.indices.clone(memory_format=torch.contiguous_format)
                device = next(tensors_in([args[1:], kwargs]), indices).device  # that of an index
                return [part.cpu() for part in tensors_in(func(indices.to(device), *args[1:], **kwargs))], trace.is_log
        return [], False

    def _record(self, output: Any, indices: list[Tensor], is_log: bool, dtype: torch.dtype) -> None:
        for tensor, own in zip(tensors_in(output), indices, strict=True):
            if tensor.shape == own.shape and tensor.dtype in (dtype, torch.float32, torch.float64):
                self._traces[id(tensor)] = _Provenance(tensor, _version(tensor), own, is_log)

    def _trace(self, tensor: object) -> _Provenance | None:
        trace = self._traces.get(id(tensor))
        return trace if trace and trace.version == _version(trace.tensor) else None


def _version(tensor: Tensor) -> int:
    """It rises with every change in place, through any view."""
    return 0 if tensor.is_inference() else tensor._version
