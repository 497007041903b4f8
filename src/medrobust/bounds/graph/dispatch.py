"""Watching a pass below Python, where the operators of scripted, traced and compiled code show too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from medrobust.models.operators import tensors_in

RANDOM = "A model that draws random numbers cannot be bounded."
HIDDEN = (
    "The model cannot be bounded: part of it runs out of sight, as scripted, traced or custom code does, or on "
    "another thread. Use the plain PyTorch code that it came from."
)
STATEFUL = "The model cannot be bounded: it changes {} as it runs, so its answer may depend on earlier images."


def memory(tensor: Tensor) -> int:
    """The same for a tensor and all its views."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


class Dispatches(TorchDispatchMode):
    """Notes where the memory of each operand comes from, and what is wrong with the pass.

    Each dictionary holds its tensors, so that their memory is not reused.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.followed: dict[int, Tensor] = {}
        """Memory that depends on the image. The recorder fills this in."""
        self.made: dict[int, Tensor] = {}
        self.given: dict[int, Tensor] = {}
        """Memory that was read but not made in this pass: weights, or the result of a kernel that went unseen."""
        self.faults: list[str] = []
        """Kept and not raised, since TorchScript rewrites an exception, and a model may catch one."""
        self._is_in_call, self._is_vetted = False, False
        self._written: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds

    def reads(self, tensor: Tensor) -> None:
        key = memory(tensor)
        if key not in self.made and key not in self.followed:
            self.given[key] = tensor

    @contextmanager
    def call(self, *, is_vetted: bool) -> Iterator[list[Tensor]]:
        """A call that the recorder saw, which may use the image only if vetted. Yields the tensors that it writes."""
        self._is_in_call, self._is_vetted, self._written = True, is_vetted, []
        try:
            yield self._written
        finally:
            self._is_in_call, self._is_vetted, self._written = False, False, []

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # or the recorder would take a scripted operator for a call from Python
            return self._run(func, args, kwargs or {})

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = [] if op is torch.ops.aten.lift_fresh.default else list(tensors_in([args, kwargs]))  # a literal
        if not self._is_vetted:
            for tensor in operands:
                self.reads(tensor)
            if torch.Tag.nondeterministic_seeded in op.tags:
                self.faults.append(RANDOM)
            if op.namespace not in ("aten", "prim", "profiler") or any(memory(t) in self.followed for t in operands):
                self.faults.append(HIDDEN)

        for number, parameter in enumerate(op._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                self._written += tensors_in(args[number] if number < len(args) else kwargs.get(parameter.name))
        if any(memory(tensor) in self.given for tensor in self._written):
            self.faults.append(STATEFUL.format("a tensor of its own"))

        output = op(*args, **kwargs)
        # An extension's kernel fills an empty tensor without an operator.
        if self._is_in_call or "empty" not in op.__name__:
            self.made |= {key: tensor for tensor in tensors_in(output) if (key := memory(tensor)) not in self.given}
        return output
