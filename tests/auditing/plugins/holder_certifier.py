"""A certifier in one file. Once this is imported, every audit that it applies to uses it."""

import copy

from medrobust.attacks.criteria import untargeted
from medrobust.bounds import Certifier, UnboundableError, register_certifier
from medrobust.engine import Exact


@register_certifier("holder-inequality")
class Holder(Certifier):
    """A linear model's margin falls by at most ε times the dual norm of its gradient."""

    order = 5  # before IBP
    is_cheap = True

    def require_applies(self, model, threat):
        if model.graph.activations or model.classes != 2:
            raise UnboundableError("Hölder's inequality needs a linear model with two classes.")

    def bound(self, model, x, y, threat, deadline):
        margin, gradient = untargeted(y).gradient(Exact(copy.deepcopy(model.module).double()), x.double())
        return margin - threat.eps * threat.dual_norm(gradient)
