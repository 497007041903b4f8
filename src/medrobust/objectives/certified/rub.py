"""Training on RUB, for the L1 ball: a whole small network, or the head of a large one."""

import copy
from typing import ClassVar

import torch
from torch import Tensor, nn

from medrobust.bounds.graph import Graph
from medrobust.bounds.region import Region
from medrobust.bounds.rub import Corners, require_l1
from medrobust.engine import InferenceOptimiser, Network, Traits
from medrobust.models.heads import find_head, watching_inputs
from medrobust.models.margin import class_margins, class_scores
from medrobust.objectives.base import TrainingDefaults, as_argument
from medrobust.objectives.certified.base import CertifiedLoss
from medrobust.threats import Threat


class RUB(CertifiedLoss):
    """Training on the robust upper bound, RUB (Bertsimas et al., 2021, arXiv:2112.09279).

    The loss is `logsumexp_k g_k`, where `g_k` bounds class k's logit less the true class's from above.

    Args:
        threat: The L1 ball to train against.
        weight: The bound's share of the loss, above 0 and at most 1. By default 1.
        temper: The q of generalised cross-entropy, from 0 to 1. Above 0, hopeless images count for less.
        fast: False turns the engine off.

    Raises:
        InputError: If `weight` or `temper` is out of range.
    """

    traits = Traits(1000, own_passes=True, is_static=False)
    defaults = TrainingDefaults(lr=5e-3)
    norm = "l1"
    architecture: ClassVar[str | None] = "provable-dense"
    large_architecture = None
    max_image_size: ClassVar[int | None] = 32
    default_weight = 1.0

    def _set_up(self, graph: Graph, x: Tensor) -> None:
        require_l1(self.threat)
        Corners(graph)

    def bound(self, graph: Graph, region: Region, spec: Tensor) -> Tensor:
        return Corners(graph).at_worst_corners(region, spec)


class RUBHead(RUB):
    """RUB on a trained model's dense head, over its frozen features and against its own soft labels.

    `loss` is given those as `y`, and takes each class in turn as the true one.

    Args:
        threat: An L1 ball in the space of those features. It says nothing about changes to the image.
        weight: The bound's share of the loss, above 0 and at most 1. By default 1.
        temper: The q of generalised cross-entropy, from 0 to 1. Above 0, hopeless images count for less.
        fast: False turns the engine off.

    Raises:
        InputError: If `weight` or `temper` is out of range.
    """

    traits = Traits(3)
    freezes = "features"
    has_teacher = True
    defaults = TrainingDefaults(min_steps=150, min_epochs=3, pretrained_lr=1e-3)
    val_metric = "features"
    architecture = None
    max_image_size = None

    def __init__(self, threat: Threat, weight: float | None = None, *, temper: float = 0, fast: bool = True) -> None:
        super().__init__(threat, weight, temper=temper, fast=fast)
        self.teacher: nn.Module | None = None
        self._inference = InferenceOptimiser(fast=fast, planned_passes=0)

    def bind(self, model: nn.Module, x: Tensor) -> None:
        self._features_and_head(model, x)

    def forward(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        features, head = self._features_and_head(model, x)
        assert self.teacher is not None
        with torch.no_grad():
            soft_labels = class_scores(self.teacher.eval()(features)).softmax(1)
        return self.loss(head, features, soft_labels, as_argument(self.threat.eps, x))

    def loss(self, network: Network, x: Tensor, y: Tensor, eps: Tensor, *others: Tensor) -> Tensor:
        (output, graph), (count, classes) = self._run_with_graph(network, x), y.shape
        labels = torch.arange(classes, device=x.device).repeat(count)
        radii = eps.reshape(-1).expand(count).repeat_interleave(classes)
        bounds = self._margin_bounds(graph, x.repeat_interleave(classes, 0), labels, radii)
        margins = class_margins(output.repeat_interleave(classes, 0), labels)
        return (y.flatten() * self._gce(self._combine(margins, bounds, as_argument(self.weight, x)))).sum() / count

    def survives(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        features, head = self._features_and_head(model, x)
        return self._verified(head, features, y)

    def _features_and_head(self, model: nn.Module, x: Tensor) -> tuple[Tensor, nn.Module]:
        if self.teacher is None:
            self._head = [find_head(model, x)]  # in a list, so that the model's layers do not become the objective's
            self.teacher = copy.deepcopy(self._head[0]).requires_grad_(False)
        head = self._head[0]
        with watching_inputs([head[0]]) as calls, self._inference.freeze(model, x, 1) as frozen:
            frozen(x)
        features = calls[-1][1].to(x.dtype)
        super().bind(head, features)
        return features, head
