"""Predictor-verifier training (Dvijotham et al., 2018)."""

import torch
from torch import Tensor, nn

from medrobust.bounds.crown.backward import BackwardBounds
from medrobust.bounds.crown.patches import whole_field
from medrobust.bounds.graph import Graph
from medrobust.bounds.ibp import interval_boxes
from medrobust.bounds.lagrangian import lagrangian
from medrobust.bounds.learned_dual import LearnedVerifier
from medrobust.bounds.region import Region
from medrobust.engine import Network, Traits
from medrobust.errors import InputError
from medrobust.models.modes import evaluating
from medrobust.objectives.base import TrainingDefaults
from medrobust.objectives.certified.base import CertifiedLoss
from medrobust.threats import Threat

_RIVALS = 2


class PVT(CertifiedLoss):
    """Predictor-verifier training (Dvijotham et al., 2018, arXiv:1805.10265), with the backward-forward verifier.

    The bound is the Lagrangian dual over IBP's intermediate bounds, at the multipliers that the verifier predicts.
    Both networks learn. With many classes, only the two rivals with the lowest IBP bounds get multipliers, and the
    others keep those bounds.

    Args:
        threat: The ball to train against.
        weight: The bound's share of the loss, above 0 and at most 1. By default 0.8.
        temper: The q of generalised cross-entropy, from 0 to 1. Above 0, hopeless images count for less.
        fast: False turns the engine off.

    Raises:
        InputError: If `weight` or `temper` is out of range.
    """

    traits = Traits(24, own_passes=True)
    kind = "backward-forward"

    def __init__(self, threat: Threat, weight: float | None = None, *, temper: float = 0, fast: bool = True) -> None:
        super().__init__(threat, weight, temper=temper, fast=fast)
        self.verifier: LearnedVerifier | None = None

    def _set_up(self, graph: Graph, x: Tensor) -> None:
        if not any(op.is_piecewise_linear for op in graph.activations.values()):
            raise InputError("A verifier predicts the slopes of ReLUs, and this model has none. Use ibp.")
        fresh = LearnedVerifier(graph, self.kind).to(x)
        shapes = [[weight.shape for weight in v.parameters()] for v in (fresh, self.verifier) if v is not None]
        if self.verifier is None or shapes[0] != shapes[1]:
            self.verifier = fresh

    def attachments(self) -> dict[str, Tensor]:
        return {} if self.verifier is None else self.verifier.attachments()

    def bound(self, graph: Graph, region: Region, spec: Tensor) -> Tensor:
        assert self.verifier is not None
        boxes = interval_boxes(graph, region)
        relaxed = BackwardBounds(graph, whole_field(graph, graph.output), boxes, sound=False)
        if spec.shape[1] <= _RIVALS:
            return relaxed.estimate(spec, self.verifier(relaxed, spec))
        bounds = lagrangian(graph, boxes, spec, {})
        nearest = bounds.topk(_RIVALS, largest=False).indices
        spec = spec.take_along_dim(nearest[..., None], 1)
        return bounds.scatter(1, nearest, relaxed.estimate(spec, self.verifier(relaxed, spec)).to(bounds.dtype))


class DirectPVT(PVT):
    """Predictor-verifier training with the direct verifier, which reads each layer's bounds and the class pair.

    Args:
        threat: The ball to train against.
        weight: The bound's share of the loss, above 0 and at most 1. By default 0.8.
        temper: The q of generalised cross-entropy, from 0 to 1. Above 0, hopeless images count for less.
        fast: False turns the engine off.

    Raises:
        InputError: If `weight` or `temper` is out of range.
    """

    kind = "direct"


class VerifierAlone(PVT):
    """Fits the verifier of `PVT` to a trained model, which stays as it is. The loss is minus the mean bound.

    Args:
        threat: The ball to train against.
        weight: Has no effect on this loss.
        temper: The q of generalised cross-entropy, which `train` leaves at 0 for this method.
        fast: False turns the engine off.

    Raises:
        InputError: If `weight` or `temper` is out of range.
    """

    freezes = "model"
    options = ()
    defaults = TrainingDefaults(min_steps=300, min_epochs=1, lr=0.02, pretrained_lr=0.02)

    def forward(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        with evaluating(model):
            return super().forward(model, x, y)

    def _run_with_graph(self, network: Network, x: Tensor) -> tuple[Tensor, Graph]:
        with torch.no_grad():
            return super()._run_with_graph(network, x)

    def _combine(self, margins: Tensor, bounds: Tensor, weight: Tensor) -> Tensor:
        # Not the cross-entropy: it would spend the verifier on the few worst images, which no slopes can prove.
        return -bounds.mean(1)
