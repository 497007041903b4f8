"""aRUB, the approximate robust upper bound (Bertsimas et al., 2021)."""

import torch
from torch import Tensor

from medrobust.engine import Network, twice_differentiable
from medrobust.models.margin import class_scores
from medrobust.objectives.base import Objective


class ARUB(Objective):
    """`logsumexp_k(m_k + ε·‖∇ₓ m_k‖_q)`, with `m_k` class k's logit less the true class's and q the dual norm.

    It is a first-order estimate of the worst loss in the ball, not a proof. K classes take K − 1 input gradients.
    """

    second_order = True
    loss_passes = 6

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor) -> Tensor:
        learning = torch.is_grad_enabled()
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            with twice_differentiable():
                output = network(x)
            scores = class_scores(output)
            classes = scores.shape[1]
            rivals = (y[:, None] + torch.arange(1, classes, device=y.device)) % classes
            leads = scores.gather(1, rivals) - scores.gather(1, y[:, None])
            slopes = [
                self.threat.dual_norm(torch.autograd.grad(lead.sum(), x, retain_graph=True, create_graph=learning)[0])
                for lead in leads.unbind(1)
            ]
        worst = leads + eps.reshape(-1, 1) * torch.stack(slopes, 1)
        return torch.cat([torch.zeros_like(worst[:, :1]), worst], 1).logsumexp(1).mean()
