"""A fast version of a loss function, which still returns an ordinary autograd loss."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from medrobust.engine.compiling import Compiled
from medrobust.engine.cost import Cost
from medrobust.engine.rewrites import Network, rewritten
from medrobust.engine.tracing import signature, state

Loss = Callable[[Network, Tensor, Tensor, Tensor], Tensor]
"""(network, x, y, eps) -> a scalar."""


class FastLoss:
    """Runs a loss with the model rewritten, and compiled once the run is long enough to repay that.

    `passes` is the loss's cost with its gradient, in forward passes. `second_order` says that it differentiates
    the network itself. Without `planned_steps`, the length of the run is the number of steps so far.
    """

    def __init__(self, *, passes: float, second_order: bool, planned_steps: int | None = None) -> None:
        self.passes = passes
        self.second_order = second_order
        self.planned_steps = planned_steps
        self._signature: Hashable = None

    def __call__(self, loss: Loss, model: nn.Module, x: Tensor, y: Tensor, eps: Tensor) -> Tensor:
        if (current := signature(model, x)) != self._signature:
            self._signature, self._cost, self._compiled = current, Cost.measure(model, x), Compiled()
            self._steps, self._shapes = 0, (x.shape, y.shape, eps.shape)
        self._steps += 1
        half = self._cost.half(gradients_of_weights=True)

        def run(network: Network, x: Tensor, y: Tensor, eps: Tensor) -> Tensor:
            return loss(rewritten(network, half, second_order=self.second_order), x, y, eps)

        if self._should_compile(x, y, eps) and (value := self._run_compiled(run, model, x, y, eps)) is not None:
            return value
        return run(model, x, y, eps)

    def _should_compile(self, x: Tensor, y: Tensor, eps: Tensor) -> bool:
        only_weights_learn = torch.is_grad_enabled() and not (x.requires_grad or eps.requires_grad)
        return (
            only_weights_learn
            and (x.shape, y.shape, eps.shape) == self._shapes
            and self._cost.repays_compiling((self.planned_steps or self._steps) * self.passes, self.passes)
        )

    def _run_compiled(self, loss: Loss, model: nn.Module, x: Tensor, y: Tensor, eps: Tensor) -> Tensor | None:
        live = state(model)
        learned = [name for name, tensor in live.items() if tensor.requires_grad]

        def flat(inputs: Sequence[Tensor]) -> list[Tensor]:
            x, y, eps, *tensors = inputs
            values = dict(zip(live, tensors, strict=True))
            with torch.enable_grad():
                values |= {name: values[name].detach().requires_grad_() for name in learned}
                value = loss(lambda images: torch.func.functional_call(model, values, (images,)), x, y, eps)
                return [value.detach(), *torch.autograd.grad(value, [values[name] for name in learned])]

        outputs = self._compiled(flat, [x.contiguous(), y, eps, *live.values()], model, x)
        if outputs is None:
            return None
        return _Precomputed.apply(outputs, *(live[name] for name in learned))  # type: ignore[no-any-return]


class _Precomputed(torch.autograd.Function):
    """Hands gradients that are already computed to autograd, so that hooks and accumulation work as usual."""

    @staticmethod
    def forward(ctx: Any, outputs: Sequence[Tensor], *parameters: Tensor) -> Tensor:
        value, *gradients = outputs
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * upstream for gradient in ctx.saved_tensors)
