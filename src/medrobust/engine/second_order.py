"""Written-out forms of the fused operators that PyTorch cannot differentiate twice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Run a model in this block to differentiate its gradient. The function it computes is unchanged."""
    with sdpa_kernel(SDPBackend.MATH), _WrittenOut():
        yield


def _hard_sigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


class _WrittenOut(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_hard_sigmoid if func is F.hardsigmoid else func)(*args, **(kwargs or {}))
