"""Sound lower bounds on a classifier's margin, by any method."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from medrobust.bounds.bab.query import Query
from medrobust.bounds.bab.solve import Answer, branch_and_bound
from medrobust.bounds.crown.intermediate import CHUNK, SLOPES, CrownConfig, interval_boxes, linear_boxes, output_bounds
from medrobust.bounds.crown.patches import cheapest_field
from medrobust.bounds.graph.trace import read_graph
from medrobust.bounds.lagrangian import interval_bounds, lagrangian, optimised_dual
from medrobust.bounds.learned_dual import attached_verifier
from medrobust.bounds.region import Region
from medrobust.bounds.rub import Corners, require_l1
from medrobust.deadline import Deadline
from medrobust.devices import full_precision, keep_freed_memory, seeded
from medrobust.engine import Exact
from medrobust.errors import InputError, require_choice, require_positive
from medrobust.models import margin as margins
from medrobust.models.checks import require_images, require_labels
from medrobust.models.outputs import read_decisions
from medrobust.oom import Backoff, scaled_batch_size
from medrobust.threats import Threat

METHODS = ("interval", "learned", "dual", "linear", "rub", "complete")
_DUAL_STEPS = 200
_WORK_PER_SECOND = {"cpu": 2e10, "cuda": 2e12}
_SECONDS_PER_IMAGE = 60.0


class BoundedModel:
    """One model, read once. Bounds are float64, (N,), and valid whenever the deadline stops them."""

    def __init__(self, model: nn.Module, x: Tensor, *, clip: bool = True) -> None:
        self.graph, self._exact, self._clip = read_graph(model, x), Exact(model), clip
        self.classes = self.graph.nodes[-1].size
        self.verifier = attached_verifier(getattr(model, "attachments", {}), self.graph)
        sizes = [node.size for node in self.graph.nodes]
        self._units = sum(sizes) + self.classes * max(sizes[-3:])  # the boxes, and a row for each class at the head
        keep_freed_memory()

    def batch_size(self, device: torch.device) -> int:
        return scaled_batch_size(CHUNK[device.type] // self._units)

    def linear_seconds(self, device: torch.device, threads: int) -> float:
        """Roughly what CROWN takes for one image, if half of the units need tightening."""
        sources = {self.graph.nodes[number].inputs[0] for number in self.graph.activations} | {self.graph.output}
        work = sum(self.graph.nodes[node].size * cheapest_field(self.graph, node).work for node in sources)
        return work / (_WORK_PER_SECOND[device.type] * (1 if device.type == "cuda" else threads))

    def interval(self, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        return self._each_batch(partial(interval_bounds, self.graph), x, y, threat, self.batch_size(x.device))

    def learned(self, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        """The dual at the multipliers that the model's own verifier predicts."""
        if self.verifier is None:
            raise InputError("The model has no verifier. Train it with pvt, or fit one with the method verifier.")

        def bound(region: Region, rows: Tensor) -> Tensor:
            return output_bounds(self.graph, interval_boxes(self.graph, region), rows, CrownConfig(guess=self.verifier))

        return self._each_batch(bound, x, y, threat, self.batch_size(x.device))

    def rub(self, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        require_l1(threat)
        return self._each_batch(Corners(self.graph).bounds, x, y, threat, self.batch_size(x.device))

    def dual(self, x: Tensor, y: Tensor, threat: Threat, steps: int, deadline: Deadline) -> Tensor:
        def bound(region: Region, rows: Tensor) -> Tensor:
            boxes, share = interval_boxes(self.graph, region), self.batch_size(x.device)
            parts = rows.split(share, 1)
            return torch.cat([optimised_dual(self.graph, boxes, p, steps, deadline, self.verifier) for p in parts], 1)

        return self._each_batch(bound, x, y, threat, max(1, self.batch_size(x.device) // (self.classes - 1)))

    def linear(self, x: Tensor, y: Tensor, threat: Threat, slopes: str, deadline: Deadline) -> Tensor:
        effort = replace(SLOPES[slopes], deadline=deadline, guess=self.verifier if slopes == "optimised" else None)

        def bound(region: Region, rows: Tensor) -> Tensor:
            boxes = linear_boxes(self.graph, region, effort)
            bounds = output_bounds(self.graph, boxes, rows, effort)
            return bounds if effort.as_published else bounds.maximum(lagrangian(self.graph, boxes, rows, {}))

        return self._each_batch(bound, x, y, threat, self.batch_size(x.device))

    def complete(self, image: Tensor, label: Tensor, threat: Threat, deadline: Deadline) -> Answer:
        """For a batch of one. A counterexample is an image, judged on the model itself."""

        def confirm(point: Tensor) -> Tensor | None:
            candidate = self.graph.restore(point[None]).view(image.shape).to(image.dtype)
            candidate = threat.confine(candidate, image) if self._clip else candidate
            return None if margins.margin(self._exact(candidate), label) > 0 else candidate

        rows = self._leads(label)[0]
        graph = self.graph.followed_by(rows, rows.new_zeros(len(rows)))
        clauses = torch.eye(len(rows), dtype=torch.bool, device=image.device)
        with full_precision(image.device):
            return branch_and_bound(Query(graph, self._region(image, threat), clauses, confirm), deadline)

    def _region(self, x: Tensor, threat: Threat) -> Region:
        return Region.around(self.graph.flatten(x).double(), threat, clip=self._clip)

    def _leads(self, y: Tensor) -> Tensor:
        return margins.margin_spec(y, self.classes, torch.float64)

    def _each_batch(
        self, bound: Callable[[Region, Tensor], Tensor], x: Tensor, y: Tensor, threat: Threat, size: int
    ) -> Tensor:
        def batches() -> Iterator[Tensor]:
            for rows in torch.arange(len(x), device=x.device).split(size):
                yield bound(self._region(x[rows], threat.select(rows)), self._leads(y[rows])).amin(1)

        with full_precision(x.device):
            return torch.cat(list(batches()))


@torch.inference_mode(False)
@torch.no_grad()
def margin(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    method: str = "linear",
    *,
    slopes: str = "optimised",
    steps: int = _DUAL_STEPS,
    timeout: float | None = None,
    clip: bool = True,
    outputs: str = "auto",
) -> Tensor:
    """A lower bound on each image's margin over the whole ball, (N,). Above zero proves the image.

    Args:
        model: The classifier. It is bounded in evaluation mode.
        x: Images in [0, 1].
        y: Their classes.
        threat: The ball, with one radius or one for each image.
        method: "interval", "learned", "dual", "linear", "rub" or "complete".
        slopes: For "linear": "wong-kolter", "crown" or "optimised".
        steps: For "dual": the steps of its search.
        timeout: Seconds for each image. "complete" has 60 by default, and stops once it knows the margin's sign.
        clip: Whether the ball is cut to [0, 1].
        outputs: "logits" or "probabilities", where "auto" cannot tell. One logit decides at 0, one probability at 0.5.
    """
    require_choice("method", method, METHODS)
    require_choice("slopes", slopes, SLOPES)
    require_positive(timeout=timeout, number_of_steps=steps + 1)
    if clip:
        require_images(x)
    elif method == "complete" and threat.within_box():
        raise InputError("A complete search in an L2 or L1 ball needs clip=True.")
    x, y = x.detach(), require_labels(y, len(x)).to(x.device)
    if isinstance(threat.eps, Tensor) and threat.eps.numel() not in (1, len(x)):
        raise InputError(f"ε has {threat.eps.numel()} values for {len(x)} images. Give one, or one for each image.")
    if not len(x):
        return x.new_empty(0)
    prover = BoundedModel(read_decisions(model, x, outputs).logits, x, clip=clip)
    deadline = Deadline(timeout and timeout * len(x))
    if int(y.max()) >= prover.classes:
        raise InputError(f"The model scores {prover.classes} classes, but there is a label {int(y.max())}.")

    methods: dict[str, Callable[[Tensor, Tensor, Threat], Tensor]] = {
        "interval": prover.interval,
        "learned": prover.learned,
        "rub": prover.rub,
        "dual": partial(prover.dual, steps=steps, deadline=deadline),
        "linear": partial(prover.linear, slopes=slopes, deadline=deadline),
        "complete": partial(prover.linear, slopes="crown", deadline=deadline),
    }
    backoff = Backoff()
    bounds = backoff(partial(methods[method], x, y, threat))
    if method == "complete":
        with seeded(0, x.device):
            for row in (bounds <= 0).nonzero():
                own = Deadline(timeout or _SECONDS_PER_IMAGE)
                answer = backoff(partial(prover.complete, x[row], y[row], threat.select(row), own))
                bounds[row] = bounds[row].clamp(min=answer.bound)
    rounded = bounds.to(x.dtype)
    return torch.where(rounded > bounds, rounded.nextafter(rounded.new_tensor(-torch.inf)), rounded)
