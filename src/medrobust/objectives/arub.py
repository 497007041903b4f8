"""aRUB, the approximate robust upper bound (Bertsimas et al., 2021), and the same linearisation for other losses.

Each is a first-order estimate of the worst loss in the ball, not a proof.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from medrobust.engine import Network, Traits, twice_differentiable
from medrobust.errors import InputError, require_positive
from medrobust.models.margin import cross_entropy, leads
from medrobust.objectives.base import Objective
from medrobust.threats import Threat


class _Linearised(Objective):
    traits = Traits(6, second_order=True)

    def linearised(
        self, network: Network, x: Tensor, eps: Tensor, read: Callable[[Tensor], Tensor], most: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """`read(output)`, (N, n), and how far each value can move in the ball. Past `most` columns that counts as 0."""
        learning = torch.is_grad_enabled()
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            with twice_differentiable():
                output = network(x)
            values = read(output)
            slopes = [
                self.threat.dual_norm(torch.autograd.grad(value.sum(), x, retain_graph=True, create_graph=learning)[0])
                for value in values[:, :most].unbind(1)
            ]
        return values, F.pad(eps.reshape(-1, 1) * torch.stack(slopes, 1), (0, values.shape[1] - len(slopes)))


class ARUB(_Linearised):
    """`logsumexp_k(m_k + ε·‖∇ₓ m_k‖_q)`, with `m_k` class k's logit less the true class's and q the dual norm.

    K classes take K − 1 input gradients. With `rivals`, only that many are taken, for each image's nearest rivals.
    """

    options = ("rivals",)

    def __init__(self, threat: Threat, rivals: int | None = None, *, fast: bool = True) -> None:
        super().__init__(threat, fast=fast)
        require_positive(number_of_rivals=rivals)
        self._rivals = rivals

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        def read(output: Tensor) -> Tensor:
            return leads(output, y).sort(1).values if self._rivals else leads(output, y)

        clean, reach = self.linearised(network, x, eps, read, self._rivals)
        return cross_entropy(clean - reach).mean()


class _ForEachOutput(_Linearised):
    """`y` has a number for each output, and each output takes one input gradient."""

    def labels(self, y: Tensor, x: Tensor) -> Tensor:
        return y.reshape(len(x), -1).to(x.dtype)

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        outputs, reach = self.linearised(network, x, eps, lambda output: output.reshape(len(x), -1))
        if outputs.shape != y.shape:
            raise InputError(f"The model has {outputs.shape[1]} outputs, but each image has {y.shape[1]} targets.")
        return self.worst(outputs, reach, y).mean()

    def worst(self, outputs: Tensor, reach: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError


class ARUBSquaredError(_ForEachOutput):
    """For regression: the mean of `(|h − t| + ε·‖∇ₓ h‖_q)²`."""

    def worst(self, outputs: Tensor, reach: Tensor, y: Tensor) -> Tensor:
        return ((outputs - y).abs() + reach).square()


class ARUBMultiLabel(_ForEachOutput):
    """The mean binary cross-entropy of each label's worst logit. Labels may be soft."""

    def worst(self, outputs: Tensor, reach: Tensor, y: Tensor) -> Tensor:
        ends = (outputs - reach, outputs + reach)
        return torch.maximum(*(F.binary_cross_entropy_with_logits(end, y, reduction="none") for end in ends))
