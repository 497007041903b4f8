"""Backward pass differentiable approximation (BPDA), against gradient masking. It never gives a verdict."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medrobust.engine import Exact, Score
from medrobust.models.operators import operator_name

_STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "floor_divide", "floordiv"}
_CUTS = {"detach", "data"}
_SATURATING = {"sigmoid", "tanh", "softmax", "hardtanh", "clamp", "clip"}
_INTEGER_CASTS = {"to", "type", "byte", "char", "short", "int", "long"}
_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_ARITHMETIC = {"to", "type", "type_as", "float", "double", "div", "truediv", "mul", "rmul", "add", "sub"}
_LEAK = 1e-4
_LARGEST_GRADIENT = 1e8


class BPDA:
    """BPDA (Athalye et al., 2018, arXiv:1802.00420): the same function, with straight-through gradients.

    Rounding, integer casts, thresholds, `detach` and `no_grad` pass the gradient straight through. Saturated
    functions pass a little. A gradient that is not finite is stopped where it arises, and spoils no other path.
    """

    is_exact = True

    def __init__(self, model: nn.Module) -> None:
        self._module = _Wrapped(model)
        self._exact = Exact(self._module)

    @property
    def masks(self) -> set[str]:
        """The operators met so far that would have cut the gradient."""
        return self._module.masks

    def __call__(self, x: Tensor) -> Tensor:
        return Exact(self._module.model)(x)

    def gradient(self, score: Score, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        try:
            return self._exact.gradient(score, x, y)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # an operator without a derivative
            return score(self(x), y), torch.zeros_like(x)


class _Wrapped(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.masks = model, set[str]()

    def forward(self, x: Tensor) -> Tensor:
        with _StraightThrough(self.masks):
            return self.model(x.clone())  # type: ignore[no-any-return]


class _StraightThrough(TorchFunctionMode):
    def __init__(self, masks: set[str]) -> None:
        super().__init__()
        self._masks = masks
        # For each integer or boolean tensor made from the image: itself, and its values as floats with a gradient.
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name, first = kwargs or {}, operator_name(func), args[0] if args else None
        is_followed = isinstance(first, Tensor) and first.grad_fn is not None
        if name == "set_grad_enabled":
            return None
        if is_followed and name in ("numpy", "array"):
            self._masks.add("numpy")
            return func(args[0].detach(), *args[1:], **kwargs)
        if is_followed and name in _CUTS:
            self._masks.add(name)
            return first
        is_step = name in _STEPS or kwargs.get("rounding_mode") is not None
        source = args[0].clone() if is_followed and (is_step or name in _SATURATING) else first  # it may be in place
        with torch.enable_grad():
            output = func(*args, **kwargs)
            if not isinstance(output, Tensor):
                return output
            if name in _ARITHMETIC and output.is_floating_point() and any(id(a) in self._shadows for a in args):
                output = func(*(self._shadows.get(id(a), (a, a))[1] for a in args), **kwargs).to(output.dtype)
            elif is_followed and isinstance(source, Tensor) and output.shape == source.shape:
                output = self._bridged(name, source, output, is_step)
        if output.grad_fn is not None:
            output.register_hook(_made_finite)
        return output

    def _bridged(self, name: str, source: Tensor, output: Tensor, is_step: bool) -> Tensor:
        def passing(gain: float) -> Tensor:
            return gain * (source - source.detach()).nan_to_num(0, 0, 0)

        if not output.is_floating_point():
            if name in _INTEGER_CASTS:
                self._masks.add("a cast to integers")
            if name in _INTEGER_CASTS or name in _COMPARISONS:
                self._shadows[id(output)] = output, output.to(source.dtype) + passing(_COMPARISONS.get(name, 1))
            return output
        if is_step:
            self._masks.add(name)
            return output.add_(passing(1))
        return output + passing(_LEAK) if name in _SATURATING else output


def _made_finite(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0, _LARGEST_GRADIENT, -_LARGEST_GRADIENT)
