"""A learned verifier (Dvijotham et al., 2018, arXiv:1805.10265): it predicts the dual's multipliers, with no search.

At the dual's optimum an affine layer passes its multiplier on unchanged, and a ReLU scales it by a slope. So the
verifier predicts those slopes, and the multipliers follow. Whatever it predicts, the bound is sound. It starts
near slopes of zero, which are never looser than intervals.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from medrobust.bounds.crown.backward import BackwardBounds
from medrobust.bounds.graph import Graph
from medrobust.errors import InputError, require_choice

KINDS = ("direct", "backward-forward")
ATTACHMENT = "verifier/"
_STATE = 16
_FIRST_LOGIT = -3.0
_GAIN = 10.0  # logits must grow well beyond 1, at the predictor's learning rate


class _Layer(nn.Module):
    """Logits of one layer's slopes. Neurons are (B, S, positions, channels), and positions share their weights."""

    def __init__(self, channels: int, classes: int, *, is_swept: bool) -> None:
        super().__init__()
        self.channels = channels
        self.by_box = nn.Parameter(torch.zeros(2, channels))
        if is_swept:
            self.by_worst_case = nn.Parameter(torch.zeros(channels))
        else:
            self.read, self.pair = nn.Linear(channels, _STATE), nn.Linear(classes, _STATE, bias=False)
            self.write = nn.Parameter(torch.zeros(_STATE, channels))

    def from_box(self, centre: Tensor) -> Tensor:
        """`centre` is the middle of each neuron's box, in radii."""
        return _FIRST_LOGIT + _GAIN * torch.addcmul(self.by_box[0], self.by_box[1], centre)

    def from_pair(self, centre: Tensor, spec: Tensor) -> Tensor:
        return (self.read(centre) + self.pair(spec)[:, :, None]).relu() @ self.write  # type: ignore[no-any-return]

    def from_worst_case(self, value: Tensor) -> Tensor:
        return _GAIN * self.by_worst_case * value


class LearnedVerifier(nn.Module):
    """`(relaxed network, spec) -> slopes`, with a small network for each ReLU layer.

    The *direct* one reads that layer's boxes and the class pair. The *backward-forward* one first sweeps the class
    pair back to the input, through the predictor's own layers, and then sweeps the worst input forwards. It reads
    where in its box that input leaves each neuron.
    """

    def __init__(self, graph: Graph, kind: str = "backward-forward") -> None:
        super().__init__()
        require_choice("verifier", kind, KINDS)
        self.kind, classes = kind, graph.nodes[-1].size
        widths = [graph.nodes[number].shape[-1] for number, op in graph.activations.items() if op.is_piecewise_linear]
        self.layers = nn.ModuleList(_Layer(width, classes, is_swept=kind != "direct") for width in widths)

    def forward(self, relaxed: BackwardBounds, spec: Tensor) -> Tensor:
        numbers = [number for number in relaxed.relaxations if relaxed.graph.activations[number].is_piecewise_linear]
        layers = {n: layer for n, layer in zip(numbers, self.layers, strict=True) if isinstance(layer, _Layer)}
        scales, centres = {}, {}
        for number, layer in layers.items():
            lower, upper = (
                end.detach().unflatten(2, (-1, layer.channels)) for end in relaxed.relaxations[number].box[:2]
            )
            scales[number] = 1 / (upper - lower).clamp_min(1e-12)
            centres[number] = ((lower + upper) * scales[number]).clamp(-1, 1)
        logits = {number: layer.from_box(centres[number]) for number, layer in layers.items()}
        if self.kind == "direct":
            return _slopes(relaxed, {n: logits[n] + layer.from_pair(centres[n], spec) for n, layer in layers.items()})

        with torch.no_grad():
            values = relaxed.forward(relaxed.finish(relaxed.begin(spec), _slopes(relaxed, logits)))
        for number, layer in layers.items():
            worst = values[relaxed.graph.nodes[number].inputs[0]].unflatten(2, (-1, layer.channels))
            logits[number] = logits[number] + layer.from_worst_case(2 * scales[number] * worst)
        return _slopes(relaxed, logits)

    def attachments(self) -> dict[str, Tensor]:
        return {f"{ATTACHMENT}{self.kind}/{name}": tensor for name, tensor in self.state_dict().items()}


def attached_verifier(attachments: Mapping[str, Tensor], graph: Graph) -> LearnedVerifier | None:
    """The verifier that was saved with a model, if there is one."""
    for kind in KINDS:
        prefix = f"{ATTACHMENT}{kind}/"
        if weights := {name.removeprefix(prefix): t for name, t in attachments.items() if name.startswith(prefix)}:
            with torch.random.fork_rng([]):
                verifier = LearnedVerifier(graph, kind)
            try:
                verifier.load_state_dict(weights)
            except RuntimeError as error:
                raise InputError("The verifier that is saved with the model was made for another network.") from error
            return verifier.to(graph.order.device).requires_grad_(False)
    return None


def _slopes(relaxed: BackwardBounds, logits: Mapping[int, Tensor]) -> Tensor:
    """Each within its neuron's range. Sigmoid and tanh keep their default lines."""
    slopes = [
        torch.addcmul(lines.least, lines.most - lines.least, logits[number].flatten(2).sigmoid())
        if number in logits
        else lines.start
        for number, lines in relaxed.relaxations.items()
    ]
    count = max(part.shape[1] for part in slopes)
    return torch.cat([part.expand(-1, count, -1) for part in slopes], 2)
