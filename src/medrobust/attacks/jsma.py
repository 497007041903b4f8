"""The Jacobian-based saliency map attack, which changes few pixels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from medrobust.attacks.base import MinimumNormAttack, register_attack
from medrobust.attacks.criteria import Criterion, class_odds
from medrobust.attacks.running import Target, attack_images
from medrobust.engine import Frozen
from medrobust.errors import require_positive
from medrobust.models.margin import class_scores
from medrobust.threats import Threat


@register_attack("jsma")
@dataclass(frozen=True)
class JSMA(MinimumNormAttack):
    """JSMA (Papernot et al., 2016, arXiv:1511.07528): set the two most salient values to 0 or 1 at a time.

    The saliency is that of the class probabilities. Those of the other classes sum to minus the target's, so the
    best pair is the best two, and one gradient stands for the Jacobian. It counts how far each value can still move.
    """

    share: float = 0.1
    needs_norm = "l1"
    can_rescale = False  # that would undo its saturated values

    def __post_init__(self) -> None:
        require_positive(share=self.share)

    def minimise(self, net: Frozen, x: Tensor, criterion: Criterion, unit: Threat) -> Tensor:
        points, rows = x.clone(), torch.arange(len(x), device=x.device)
        flat = points.view(len(x), -1)
        aim = class_odds(criterion.classes, torch.full_like(criterion.classes, not criterion.is_untargeted))
        for _ in range(math.ceil(min(1, self.share) * flat.shape[1] / 2)):
            rows = rows[criterion.select(rows).margin(class_scores(net(points[rows]))) > 0]
            if not len(rows):
                break
            gradient = aim.select(rows).gradient(net, points[rows])[1].flatten(1).nan_to_num_(0, 0, 0)
            ends, now = (gradient > 0).to(x.dtype), flat[rows]
            saliency = gradient * (ends - now) * (now == x.flatten(1)[rows])
            gains, chosen = saliency.topk(min(2, flat.shape[1]))
            flat[rows[:, None], chosen] = torch.where(gains > 0, ends.gather(1, chosen), now.gather(1, chosen))
        return points


def jsma(
    model: nn.Module, x: Tensor, y: Tensor, share: float = 0.1, *, target: Target = None, outputs: str = "auto"
) -> Tensor:
    """The Jacobian-based saliency map attack (Papernot et al., 2016, arXiv:1511.07528).

    Args:
        model: Maps images in [0, 1] to logits or probabilities. It runs in evaluation mode and is left as it was.
        x: The images, (N, C, H, W) in [0, 1].
        y: Their class numbers, (N,).
        share: The largest share of an image's values to change.
        target: The class to aim for, or one for each image. None is untargeted: any mistake will do.
        outputs: What the model returns: "logits", "probabilities", or "auto" to work it out.

    Returns:
        A misclassified image with few values changed, or else the clean one.

    Raises:
        InputError: If the images, labels or settings cannot be used.
    """
    return attack_images(JSMA(share), model, x, y, Threat(0, "l1"), target=target, outputs=outputs, fast=False)
