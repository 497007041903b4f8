"""Predictor-verifier training (Dvijotham et al., 2018)."""

import torch
from torch import Tensor, nn

from medrobust.bounds.crown.backward import BackwardBounds
from medrobust.bounds.crown.intermediate import interval_boxes
from medrobust.bounds.crown.patches import whole_field
from medrobust.bounds.graph.graph import Graph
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
    """The Lagrangian dual over interval boxes, at the multipliers that a verifier predicts. Both networks learn.

    With many classes only the two rivals with the lowest interval bounds get multipliers. The others keep those bounds.
    """

    traits = Traits(24, own_passes=True)
    kind = "backward-forward"

    def __init__(self, threat: Threat, weight: float | None = None, *, temper: float = 0, fast: bool = True) -> None:
        super().__init__(threat, weight, temper=temper, fast=fast)
        self.verifier: LearnedVerifier | None = None

    def meet(self, graph: Graph, x: Tensor) -> None:
        if not any(op.is_piecewise_linear for op in graph.activations.values()):
            raise InputError("A verifier predicts the slopes of ReLUs, and this model has none. Use ibp.")
        fresh = LearnedVerifier(graph, self.kind).to(x)
        shapes = [[weight.shape for weight in v.parameters()] for v in (fresh, self.verifier) if v is not None]
        if self.verifier is None or shapes[0] != shapes[1]:
            self.verifier = fresh

    def attachments(self) -> dict[str, Tensor]:
        return {} if self.verifier is None else self.verifier.attachments()

    def bound(self, graph: Graph, region: Region, rows: Tensor) -> Tensor:
        assert self.verifier is not None
        boxes = interval_boxes(graph, region)
        relaxed = BackwardBounds(graph, whole_field(graph, graph.output), boxes, sound=False)
        if rows.shape[1] <= _RIVALS:
            return relaxed.estimate(rows, self.verifier(relaxed, rows))
        bounds = lagrangian(graph, boxes, rows, {})
        nearest = bounds.topk(_RIVALS, largest=False).indices
        rows = rows.take_along_dim(nearest[..., None], 1)
        return bounds.scatter(1, nearest, relaxed.estimate(rows, self.verifier(relaxed, rows)).to(bounds.dtype))


class DirectPVT(PVT):
    kind = "direct"


class VerifierAlone(PVT):
    """Fits a verifier to a trained model, which stays as it is. The loss is minus the mean bound."""

    keeps = "model"
    options = ()
    pace = TrainingDefaults(least_steps=300, least_epochs=1, rate=0.02, pretrained_rate=0.02)

    def forward(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        with evaluating(model):
            return super().forward(model, x, y)

    def watch(self, network: Network, x: Tensor) -> tuple[Tensor, Graph]:
        with torch.no_grad():
            return super().watch(network, x)

    def blend(self, seen: Tensor, bounded: Tensor, weight: Tensor) -> Tensor:
        # Not the cross-entropy: it would spend the verifier on the few worst images, which no slopes can prove.
        return -bounded.mean(1)
