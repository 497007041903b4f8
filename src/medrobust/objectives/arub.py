"""aRUB, the approximate robust upper bound (Bertsimas et al., 2021)."""

import torch
from torch import Tensor

from medrobust.engine import Network, Traits, twice_differentiable
from medrobust.models.margin import cross_entropy, leads
from medrobust.objectives.base import Objective


class ARUB(Objective):
    """`logsumexp_k(m_k + ε·‖∇ₓ m_k‖_q)`, with `m_k` class k's logit less the true class's and q the dual norm.

    It is a first-order estimate of the worst loss in the ball, not a proof. K classes take K − 1 input gradients.
    """

    traits = Traits(6, second_order=True)

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        learning = torch.is_grad_enabled()
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            with twice_differentiable():
                output = network(x)
            clean = leads(output, y)
            slopes = [
                self.threat.dual_norm(torch.autograd.grad(lead.sum(), x, retain_graph=True, create_graph=learning)[0])
                for lead in clean.unbind(1)
            ]
        return cross_entropy(clean - eps.reshape(-1, 1) * torch.stack(slopes, 1)).mean()
