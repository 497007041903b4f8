"""What the attacker may do. This is the only code that knows a norm."""

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from medrobust.errors import InputError, require_choice

ORDERS = {"linf": math.inf, "l2": 2.0, "l1": 1.0}
_DUAL_ORDERS = {"linf": 1.0, "l2": 2.0, "l1": math.inf}
_SYMBOLS = {"linf": "L∞", "l2": "L2", "l1": "L1"}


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


@dataclass(frozen=True)
class Threat:
    """A ball of radius `eps` around each image, cut to the box [0, 1].

    `eps` is a number, or a tensor that holds one radius or one for each image.
    """

    eps: float | Tensor
    norm: str = "linf"

    def __post_init__(self) -> None:
        require_choice("norm", self.norm, ORDERS)
        if not isinstance(self.eps, Tensor):
            object.__setattr__(self, "eps", parse_eps(self.eps))
        elif self.eps.is_complex() or not ((self.eps >= 0) & self.eps.isfinite()).all():
            raise InputError("Every ε in the tensor must be a finite number, zero or more.")

    def require_fits(self, x: Tensor) -> None:
        """Refuse radii that are not valid for these images. A tensor may have changed since it was first checked."""
        self.__post_init__()
        if isinstance(self.eps, Tensor) and (self.eps.numel() not in (1, len(x)) or self.eps.squeeze().dim() > 1):
            raise InputError(f"Give one ε, or one for each of {len(x)} images, not the shape {tuple(self.eps.shape)}.")

    @property
    def symbol(self) -> str:
        return _SYMBOLS[self.norm]

    @property
    def is_box(self) -> bool:
        return self.norm == "linf"

    def require_plausible(self) -> None:
        """Refuse a radius that was given in grey levels by mistake."""
        eps = float(self.eps)
        if self.norm == "linf" and eps >= 1:
            raise InputError(f"ε = {eps:g} allows any image, since pixels run from 0 to 1. Did you mean {eps:g}/255?")

    def with_eps(self, eps: float | Tensor) -> "Threat":
        """The same ball with another radius. A tensor is not read here, since that would wait for the GPU."""
        if not isinstance(eps, Tensor):
            return replace(self, eps=eps)
        threat = copy.copy(self)
        object.__setattr__(threat, "eps", eps)
        return threat

    def for_each(self, x: Tensor) -> "Threat":
        """With one radius for each image."""
        return self.with_eps(self._radius(x).flatten().expand(len(x)))

    def select(self, rows: Tensor) -> "Threat":
        """The threat to some images of a batch."""
        if isinstance(self.eps, Tensor) and self.eps.numel() > 1:
            return self.with_eps(self.eps.to(rows.device)[rows])
        return self

    def size(self, delta: Tensor) -> Tensor:
        """Each perturbation's norm, (N,)."""
        return torch.linalg.vector_norm(delta.flatten(1), ORDERS[self.norm], dim=1)  # type: ignore[no-any-return]

    def dual_norm(self, gradient: Tensor) -> Tensor:
        """The most that a linear function with this gradient can rise over the unit ball, (N,)."""
        flat = gradient.flatten(1)
        if self.norm == "linf":
            return flat.abs().sum(1)  # several times faster than vector_norm on the CPU
        return torch.linalg.vector_norm(flat, _DUAL_ORDERS[self.norm], dim=1)  # type: ignore[no-any-return]

    def steepest(self, gradient: Tensor) -> Tensor:
        """The point of the unit ball at which `dual_norm` is reached."""
        if self.norm == "l2":
            return _unit(gradient)
        if self.norm == "linf":
            return gradient.sign()
        flat = gradient.flatten(1)
        return (flat.sign() * torch.zeros_like(flat).scatter_(1, flat.abs().argmax(1, True), 1)).view(gradient.shape)

    def step(self, point: Tensor, gradient: Tensor, share: float | Tensor) -> Tensor:
        """Move `share` of the radius along the steepest ascent. The result still needs projecting."""
        length = self._radius(point) * (per_image(share, point) if isinstance(share, Tensor) else share)
        if self.norm == "linf":
            return torch.addcmul(point, gradient.sign(), length)
        # These balls share one budget among the pixels, so none is spent pushing against the box.
        room = torch.where(gradient > 0, 1 - point, point)
        gradient = gradient * (room > 0)
        if self.norm == "l2":
            return point + length * _unit(gradient)
        order = gradient.abs().flatten(1).argsort(dim=1, descending=True)
        ranked_room = room.flatten(1).gather(1, order)
        budget_left = length.reshape(-1, 1) - (ranked_room.cumsum(1) - ranked_room)
        moves = torch.minimum(ranked_room, budget_left.clamp_min(0))
        return point + gradient.sign() * torch.empty_like(moves).scatter_(1, order, moves).view(point.shape)

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        """Bring `point` into the ball around `x` and into the box, up to rounding."""
        radius = self._radius(x)
        if self.norm == "linf":
            return (point - x).clamp_(-radius, radius).add_(x).clamp_(0, 1)
        # Shrinking towards x cannot leave the box, so the box comes first.
        delta = point.clamp(0, 1) - x
        if self.norm == "l2":
            length = per_image(self.size(delta), x)
            delta = delta * torch.where(length > radius, radius / length, 1)
        else:
            ranked = delta.abs().flatten(1).sort(dim=1, descending=True).values
            counts = torch.arange(1, ranked.shape[1] + 1, device=x.device)
            cut = ((ranked.cumsum(1) - radius.reshape(-1, 1)) / counts).amax(1).clamp_min(0)
            delta = delta.sign() * (delta.abs() - per_image(cut, x)).clamp_min(0)
        return (x + delta).clamp_(0, 1)

    def fill(self, point: Tensor, x: Tensor, pattern: Tensor) -> Tensor:
        """Add as much of `pattern` as the ball has room for. `point` must equal `x` wherever that is not zero."""
        room = self._radius(x)
        if not self.is_box:
            order, used = ORDERS[self.norm], per_image(self.size(point - x), x)
            room = (room**order - used**order).clamp_min(0) ** (1 / order) / per_image(self.size(pattern), x)
        return torch.addcmul(point, pattern, room).clamp_(0, 1)

    def confine(self, point: Tensor, x: Tensor) -> Tensor:
        """Like `project`, but rounding cannot leave the result outside the ball."""
        inner = self.with_eps((self.eps.double() if isinstance(self.eps, Tensor) else self.eps) * (1 - 1e-9))
        return torch.nextafter(inner.project(point.double(), x.double()).to(x.dtype), x)

    def sample(self, x: Tensor) -> Tensor:
        """A uniform draw from the ball around each image, clipped to the box."""
        if self.norm == "linf":
            delta = torch.empty_like(x).uniform_(-1, 1)
        else:
            direction = torch.randn_like(x)
            if self.norm == "l1":
                direction = direction.sign() * torch.empty_like(x).exponential_()
            length = torch.rand(len(x), device=x.device, dtype=x.dtype) ** (1 / x[0].numel())
            delta = direction * per_image(length / self.size(direction), x)
        return delta.mul_(self._radius(x)).add_(x).clamp_(0, 1)

    def _radius(self, x: Tensor) -> Tensor:
        # Filled on the device, since copying a number there would make the host wait.
        return per_image(self.eps.to(x) if isinstance(self.eps, Tensor) else x.new_full((), self.eps), x)


def per_image(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 1))


def _unit(gradient: Tensor) -> Tensor:
    # Scale first: the squares of a very small gradient underflow.
    largest = gradient.abs().flatten(1).amax(1).clamp_min(torch.finfo(gradient.dtype).tiny)
    scaled = gradient / per_image(largest, gradient)
    return scaled / per_image(scaled.flatten(1).norm(dim=1).clamp_min(1e-12), gradient)
