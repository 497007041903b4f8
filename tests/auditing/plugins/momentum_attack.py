"""An attack in one file. Once this is imported, `mr.audit(..., attacks="standard,mi-fgsm")` runs it."""

from dataclasses import dataclass

import torch
from torch.nn.functional import normalize

from medrobust.attacks import FixedEpsilonAttack, register_attack
from medrobust.attacks.state import AttackState


@register_attack("mi-fgsm")
@dataclass(frozen=True)
class MomentumFGSM(FixedEpsilonAttack):
    """MI-FGSM (Dong et al., 2018, arXiv:1710.06081): iterative FGSM with momentum."""

    steps: int = 10
    decay: float = 1.0

    @property
    def passes(self):
        """The cost for one image, for the time estimate: a forward and a backward pass in each step."""
        return 2 * self.steps

    def start(self, x, threat):
        """From the clean images. The default is a random start."""
        return threat.origin(x)

    def search(self, net, start, x, criterion, threat, *, stop_early):
        """Lower the criterion's margin. The audit judges the result on the user's own model."""
        state = AttackState(x, criterion, threat, criterion.margin(net(x)))
        point, velocity = start, torch.zeros_like(start)
        for _ in range(self.steps):
            gradient = state.gradient(net, point)[1]
            velocity = self.decay * velocity + normalize(gradient.flatten(1), p=1).view_as(gradient)
            point = threat.project(threat.step(point, velocity, 1 / self.steps), x)
        state.record(point, criterion.margin(net(threat.apply(point, x))))
        return state.result()
