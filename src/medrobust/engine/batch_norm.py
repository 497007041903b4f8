"""Training-mode batch norm whose second derivative takes five passes over the activations, not dozens.

With x̂ the normalised input and P(g) = g − mean(g) − x̂·mean(g·x̂), the input gradient is d = γ·P(g)/σ.
P is symmetric, so for a tangent v of d:

    ∂g = γ·P(v)/σ
    ∂γ = Σ v·P(g)/σ
    ∂x = −(x̂·γ·∂γ + d·Σ v·x̂ + ∂g·Σ g·x̂) / (σ·n)
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def batch_norm(
    x: Tensor, mean: Tensor | None, variance: Tensor | None, gain: Tensor, shift: Tensor, momentum: float, eps: float
) -> Tensor:
    return _BatchNorm.apply(x, gain, shift, mean, variance, momentum, eps)  # type: ignore[no-any-return]


def _backward(
    upstream: Tensor, x: Tensor, gain: Tensor, mean: Tensor, inverse_std: Tensor, *, of_input: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's fused kernel for (γ·P(g)/σ, Σ g·x̂, Σ g)."""
    return torch.ops.aten.native_batch_norm_backward(  # type: ignore[no-any-return]
        upstream, x, gain, None, None, mean, inverse_std, True, 0.0, [of_input, True, True]
    )


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor,
        shift: Tensor,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        output, mean, inverse_std = torch.native_batch_norm(
            x, gain, shift, running_mean, running_variance, True, momentum, eps
        )
        ctx.save_for_backward(x, gain, mean, inverse_std)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        upstream = upstream.contiguous(memory_format=torch.channels_last)
        return *_BatchNormGradient.apply(upstream, *ctx.saved_tensors), None, None, None, None


class _BatchNormGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, upstream: Tensor, x: Tensor, gain: Tensor, mean: Tensor, inverse_std: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradients = _backward(upstream, x, gain, mean, inverse_std)
        ctx.save_for_backward(upstream, x, gain, mean, inverse_std, *gradients)
        ctx.set_materialize_grads(False)
        return gradients

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, v: Tensor, *of_parameters: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(tangent is not None for tangent in of_parameters):
            raise NotImplementedError("Differentiating a parameter's gradient needs fast=False.")
        g, x, gain, mean, inverse_std, d, sum_g_xhat, sum_g = ctx.saved_tensors
        v = v.contiguous(memory_format=torch.channels_last)
        count = x.numel() // x.shape[1]
        zeros, ones = torch.zeros_like(mean), torch.ones_like(mean)

        of_g, sum_v_xhat, sum_v = _backward(v, x, gain, mean, inverse_std)
        _, sum_v_g, _ = _backward(v, g, gain, zeros, ones, of_input=False)
        of_gain = inverse_std * (sum_v_g - (sum_v * sum_g + sum_v_xhat * sum_g_xhat) / count)

        factor = -inverse_std / count
        # Inference-mode batch norm with unit variance is (x − mean)·scale in one pass.
        of_x, _, _ = torch.native_batch_norm(
            x, factor * gain * of_gain * inverse_std, zeros, mean, ones, False, 0.0, 0.0
        )
        of_x.addcmul_(d, (factor * sum_v_xhat).to(x.dtype).view(-1, 1, 1))
        of_x.addcmul_(of_g, (factor * sum_g_xhat).to(x.dtype).view(-1, 1, 1))
        return of_g, of_x, of_gain, None, None
