"""What every threat model offers, be it a norm ball or a range of some transformation's parameters."""

import copy
import math
from typing import Protocol, Self

import torch
from torch import Tensor

from medrobust.errors import InputError


class ThreatModel(Protocol):
    """The changes allowed to each image, nested so that a larger `eps` allows all that a smaller one does.

    Attacks move *points*, one row for each image, and `apply` turns points into images. A norm ball's points are the
    images themselves. Subclass this to inherit every method that has a body.
    """

    @property
    def eps(self) -> float | Tensor:
        """The size of the allowed set: one for all images, or one for each."""

    def describe(self) -> str:
        """What may change, as a clause for the report."""

    def origin(self, x: Tensor) -> Tensor:
        """The points that leave the images `x` as they are."""

    def sample(self, x: Tensor) -> Tensor:
        """A random allowed point for each image."""

    def apply(self, point: Tensor, x: Tensor) -> Tensor:
        """The changed images."""

    def step(self, point: Tensor, gradient: Tensor, rel_step_size: float | Tensor) -> Tensor:
        """Move by that share of `eps` along the steepest ascent. The result still needs projecting."""

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        """The nearest allowed point, up to rounding."""

    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        """The smallest `eps` that allows each point, (N,)."""

    def pull_back(self, gradient: Tensor, point: Tensor, x: Tensor) -> Tensor:
        """A gradient with respect to `apply(point, x)`, as one with respect to `point`."""
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            return torch.autograd.grad(self.apply(point, x), point, gradient)[0]

    def confine(self, point: Tensor, x: Tensor) -> Tensor:
        """Like `project`, but rounding cannot leave the result outside the allowed set."""
        inner = self.with_eps((self.eps.double() if isinstance(self.eps, Tensor) else self.eps) * (1 - 1e-9))
        return torch.nextafter(inner.project(point.double(), x.double()).to(x.dtype), self.origin(x))

    def with_eps(self, eps: float | Tensor) -> Self:
        """The same threat at another size. A tensor is not checked here, since reading it would wait for the GPU."""
        threat = copy.copy(self)
        object.__setattr__(threat, "eps", eps if isinstance(eps, Tensor) else parse_eps(eps))
        return threat

    def eps_like(self, x: Tensor) -> Tensor:
        """`eps` on the device and in the type of `x`, shaped to broadcast over its rows."""
        # A number is filled in on the device, since copying it there would make the host wait.
        return per_image(self.eps.to(x) if isinstance(self.eps, Tensor) else x.new_full((), self.eps), x)

    def for_each(self, x: Tensor) -> Self:
        """With one `eps` for each image."""
        return self.with_eps(self.eps_like(x).flatten().expand(len(x)))

    def select(self, rows: Tensor) -> Self:
        """The threat to some images of a batch."""
        if isinstance(self.eps, Tensor) and self.eps.numel() > 1:
            return self.with_eps(self.eps.to(rows.device)[rows])
        return self

    def require_valid(self, x: Tensor | None = None) -> None:
        """Refuse a tensor of sizes that are negative, not finite, or not one for each of the images `x`."""
        if not isinstance(self.eps, Tensor):
            return
        if self.eps.is_complex() or not ((self.eps >= 0) & self.eps.isfinite()).all():
            raise InputError("Every ε in the tensor must be a finite number, zero or more.")
        if x is not None and (self.eps.numel() not in (1, len(x)) or self.eps.squeeze().dim() > 1):
            raise InputError(f"Give one ε, or one for each of {len(x)} images, not the shape {tuple(self.eps.shape)}.")


def parse_eps(value: str | float) -> float:
    """Read a perturbation size written as 0.004 or 1/255."""
    try:
        numerator, slash, denominator = value.partition("/") if isinstance(value, str) else (value, "", "")
        eps = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, TypeError, ArithmeticError):
        raise InputError(f"Cannot read ε = {value!r}. Write it as 0.004 or 1/255.") from None
    if not 0 <= eps < math.inf:
        raise InputError(f"ε must be a finite number, zero or more, not {value}.")
    return eps


def per_image(values: Tensor, x: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast against `x`."""
    return values.reshape(-1, *[1] * (x.dim() - 1))
