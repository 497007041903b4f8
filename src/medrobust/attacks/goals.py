"""What an attacker is after. Each goal has a margin, and is met when that is no longer positive."""

from typing import NamedTuple

import torch
from torch import Tensor

from medrobust.engine import Frozen, Score
from medrobust.models.margin import class_scores, kl_divergence, log_odds, margin


class Goal(NamedTuple):
    progress: Score
    """Minus the margin. A plain function, so that the engine compiles it once."""
    classes: Tensor

    def margin(self, output: Tensor) -> Tensor:
        return -self.progress(output, self.classes)

    def descent(self, net: Frozen, x: Tensor) -> tuple[Tensor, Tensor]:
        """The margin at `x`, and the gradient along which it falls."""
        progress, gradient = net.gradient(self.progress, x, self.classes)
        return -progress, gradient

    def select(self, rows: Tensor) -> "Goal":
        return Goal(self.progress, self.classes[rows])

    @property
    def is_any_mistake(self) -> bool:
        return self.progress is _mistake


def mistake(y: Tensor) -> Goal:
    """Any answer but the true one."""
    return Goal(_mistake, y)


def answer(target: Tensor) -> Goal:
    """This answer, ahead of every other."""
    return Goal(_answer, target)


def overtaking(y: Tensor, rival: Tensor) -> Goal:
    """This rival ahead of the true class."""
    return Goal(_overtaking, torch.stack([y, rival], 1))


def odds(of: Tensor, up: Tensor) -> Goal:
    """A class's odds against all the others, raised where `up` and lowered elsewhere."""
    return Goal(_odds, torch.stack([of, 2 * up.long() - 1], 1))


def divergence(clean_output: Tensor) -> Goal:
    """Class probabilities as far as can be from these. It is for training, and is never met."""
    return Goal(_divergence, clean_output)


def _divergence(output: Tensor, clean_output: Tensor) -> Tensor:
    return kl_divergence(clean_output, output)


def _mistake(output: Tensor, y: Tensor) -> Tensor:
    return -margin(output, y)


def _answer(output: Tensor, target: Tensor) -> Tensor:
    # A tie is not yet that answer.
    return margin(output, target) - torch.finfo(torch.float32).tiny


def _overtaking(output: Tensor, pairs: Tensor) -> Tensor:
    return class_scores(output).gather(1, pairs).diff(dim=1).squeeze(1)


def _odds(output: Tensor, pairs: Tensor) -> Tensor:
    return pairs[:, 1] * log_odds(output, pairs[:, 0])
