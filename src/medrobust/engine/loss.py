"""A fast version of a loss function, which still returns an ordinary autograd loss."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from medrobust.engine.compiling import Compiled
from medrobust.engine.cost import Cost
from medrobust.engine.replaying import Replay
from medrobust.engine.rewrites import rewriting, rewritten
from medrobust.engine.tracing import is_traceable, signature, state

Loss = Callable[..., Tensor]
"""(network, x, any other tensors) -> a scalar."""


class Traits(NamedTuple):
    passes: float = 3
    """The loss's cost with its gradient, in forward passes."""
    second_order: bool = False
    """It differentiates the network itself."""
    own_passes: bool = False
    """It makes passes of its own with the network's weights, which are then rewritten too."""
    is_static: bool = True
    """It does the same work whatever the images are, so it can be compiled."""
    is_pointwise: bool = False
    """Much of its time goes on simple arithmetic between the layers, which compiling fuses even on the CPU."""


class FastLoss:
    """Runs a loss with the model rewritten, and compiled once the run is long enough to repay that.

    Without `planned_steps`, the length of the run is the number of steps so far.
    """

    def __init__(self, traits: Traits, planned_steps: int | None = None) -> None:
        self.traits = traits
        self.planned_steps = planned_steps
        self._signature: Hashable = None

    def __call__(self, loss: Loss, owner: nn.Module, model: nn.Module, x: Tensor, *others: Tensor) -> Tensor:
        """`owner` holds whatever parameters the loss has of its own."""
        batch = (x, *others)
        if (current := signature(model, x)) != self._signature:
            self._signature, self._cost, self._compiled = current, Cost.measure(model, x), Compiled()
            self._replays: dict[bool, Replay] = defaultdict(Replay)
            self._steps, self._shapes = 0, [tensor.shape for tensor in batch]
        self._steps += 1
        half = self._cost.half(gradients_of_weights=True)

        def run(*batch: Tensor) -> Tensor:
            if not self.traits.own_passes:
                return loss(rewritten(model, half, second_order=self.traits.second_order), *batch)
            with rewriting(x.device, half):
                return loss(model, *batch)

        steps = self.planned_steps or self._steps
        passes, is_pointwise = self.traits.passes, self.traits.is_pointwise
        compiles = self._cost.repays_compiling(steps * passes, passes, pointwise=is_pointwise)
        compiles = compiles and not self._compiled.has_failed
        learns = any(parameter.requires_grad for module in (model, owner) for parameter in module.parameters())
        if (
            (compiles or self._cost.repays_replaying(steps))
            and learns
            and self._is_fixed(batch)
            and is_traceable(model)
        ):
            return self._run_flat(_Bound(run, model, owner), batch, compiles=compiles)
        return run(*batch)

    def _is_fixed(self, batch: Sequence[Tensor]) -> bool:
        """Whether this step does the same work as the others."""
        return (
            self.traits.is_static
            and torch.is_grad_enabled()
            and not any(tensor.requires_grad for tensor in batch)
            and [tensor.shape for tensor in batch] == self._shapes
        )

    def _run_flat(self, loss: "_Bound", batch: Sequence[Tensor], *, compiles: bool) -> Tensor:
        """The loss and its gradients as one function of plain tensors, which can be compiled and replayed."""
        live = state(loss)
        learned = [name for name, tensor in live.items() if tensor.requires_grad]

        def flat(inputs: Sequence[Tensor]) -> list[Tensor]:
            values = dict(zip(live, inputs[len(batch) :], strict=True))
            with torch.enable_grad():
                values |= {name: values[name].detach().requires_grad_() for name in learned}
                value = torch.func.functional_call(loss, values, tuple(inputs[: len(batch)]))
                wanted = [values[name] for name in learned]
                return [value.detach(), *torch.autograd.grad(value, wanted, allow_unused=True)]

        function = partial(self._compiled, flat, loss.model) if compiles else flat
        outputs = self._replays[compiles](function, [t.contiguous() for t in batch], list(live.values()), loss.model)
        return _Precomputed.apply(outputs, *(live[name] for name in learned))  # type: ignore[no-any-return]


class _Bound(nn.Module):
    """A loss together with the modules that it reads, so that their tensors can be swapped for a graph's inputs."""

    def __init__(self, loss: Loss, model: nn.Module, owner: nn.Module) -> None:
        super().__init__()
        self.forward, self.model, self.owner = loss, model, owner


class _Precomputed(torch.autograd.Function):
    """Hands gradients that are already computed to autograd, so that hooks and accumulation work as usual."""

    @staticmethod
    def forward(ctx: Any, outputs: Sequence[Tensor], *parameters: Tensor) -> Tensor:
        value, *gradients = outputs
        ctx.is_used = [gradient is not None for gradient in gradients]
        # Copies, since the next replay of a CUDA graph overwrites its outputs.
        ctx.save_for_backward(*torch._foreach_mul([gradient for gradient in gradients if gradient is not None], 1))
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scaled = iter(torch._foreach_mul(ctx.saved_tensors, upstream))
        return None, *(next(scaled) if is_used else None for is_used in ctx.is_used)
