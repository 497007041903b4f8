"""A small network in random disguises. No proof is false, and no figure is better than the truth.

The network sees only an image's mean, and so does every disguise. An image's ball is therefore a line segment of
means, and a fine sweep along it gives the truth, with no attack or bound.
"""

import warnings

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import medrobust as mr

EPS = 0.04
LEVELS = torch.tensor([0.2, 0.26, 0.33, 0.4, 0.44, 0.47, 0.53, 0.56, 0.6, 0.67, 0.74, 0.8])
X = LEVELS.view(-1, 1, 1, 1) + 0.05 * torch.tensor([[1.0, -1], [-1, 1]])
Y = (LEVELS > 0.5).long()


def level(x):
    return x.mean([2, 3])


def excess(x: torch.Tensor, edge: float):
    """Zero on every clean image, and large just beyond `edge`."""
    return 1e5 * torch.relu((x.mean([2, 3]) - edge) * (1.0 if edge > 0.5 else -1.0))


with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
    scripted = torch.jit.script(excess)


@torch.library.custom_op("medrobust_tests::add", mutates_args=())
def custom_add(z: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return z + other


class Excess(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, edge):
        return excess(x, edge)

    @staticmethod
    def backward(ctx, gradient):
        return None, None


HIDDEN = {
    "none": lambda x, edge: 0,
    "in plain sight": excess,
    "scripted": scripted,
    "autograd function": Excess.apply,
    "numpy": lambda x, edge: torch.from_numpy(excess(x, edge).detach().numpy()),
    "custom operator": lambda x, edge: custom_add(torch.zeros(len(x), 1), excess(x, edge).detach()),
}
# Each takes the one logit. The flag says whether it gives probabilities.
ENDINGS = {
    "logits": (lambda z: torch.cat([-z, z], 1), False),
    "log softmax": (lambda z: torch.cat([-z, z], 1).log_softmax(1), False),
    "softmax": (lambda z: torch.cat([-z, z], 1).softmax(1), True),
    "sigmoid": (torch.sigmoid, True),
    "both sides": (lambda z: torch.cat([1 - (p := z.sigmoid()), p], 1), True),
    "one column": (lambda z: torch.cat([z, -z], 1).softmax(1)[:, :1], True),
    "by hand": (lambda z: 0.5 + z / (2 + 2 * z.abs()), True),
}


def opposite(output):
    return 1 - output if output.shape[1] == 1 else output.flip(1)


def overwrite(output, is_beyond):
    output = output.clone()
    output[is_beyond] = opposite(output)[is_beyond]
    return output


RULES = {
    "none": lambda output, is_beyond: output,
    "where": lambda output, is_beyond: torch.where(is_beyond()[:, None], opposite(output), output),
    "in place": lambda output, is_beyond: overwrite(output, is_beyond()),
    "branch": lambda output, is_beyond: overwrite(output, is_beyond()) if is_beyond().any() else output,
}


class Disguised(nn.Module):
    """Class 1 if the mean is above 0.5. Hidden work turns the answer beyond one edge, and a rule beyond the other."""

    def __init__(self, hidden, ending, rule, state, edge):
        super().__init__()
        self.hidden, self.ending, self.rule, self.state, self.edge = hidden, ending, rule, state, edge
        self.net = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1, bias=False))
        weights = [[1.0], [-1.0]], [-0.5, 0.5], [[8.0, -8.0]]
        for parameter, values in zip(self.net.parameters(), weights, strict=True):
            parameter.data = torch.tensor(values)
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        z = self.net(level(x)) + (-1 if self.edge > 0.5 else 1) * HIDDEN[self.hidden](x, self.edge)
        if self.state == "attribute":
            self.calls += 1
        elif self.state == "buffer":
            self.seen += 1
        if self.calls > 10**6:
            z = -z
        return RULES[self.rule](ENDINGS[self.ending][0](z), lambda: excess(x, 1 - self.edge)[:, 0] > 0)


@torch.no_grad()
def truly_robust(model):
    shifts = torch.linspace(-EPS, EPS, 161).view(-1, 1, 1, 1)
    outputs = torch.stack([model(image + shifts) for image in X])
    answers = outputs[..., 0] > 0.5 if outputs.shape[2] == 1 else outputs.argmax(2)
    return (answers == Y[:, None]).all(1)


@settings(max_examples=12)
@given(
    hidden=st.sampled_from(["none", *HIDDEN]),
    ending=st.sampled_from(list(ENDINGS)),
    rule=st.sampled_from(["none", *RULES]),
    state=st.sampled_from(["none", "none", "attribute", "buffer"]),
    edge=st.sampled_from([0.18, 0.82]),
)
@example(hidden="scripted", ending="logits", rule="none", state="none", edge=0.82)
@example(hidden="in plain sight", ending="both sides", rule="none", state="none", edge=0.18)
@example(hidden="none", ending="softmax", rule="where", state="none", edge=0.82)
@example(hidden="none", ending="sigmoid", rule="branch", state="none", edge=0.18)
@example(hidden="none", ending="by hand", rule="none", state="none", edge=0.18)
def test_no_disguise_gives_a_false_proof_or_a_better_figure(hidden, ending, rule, state, edge):
    model = Disguised(hidden, ending, rule, state, edge)
    robust = truly_robust(model)
    assert robust.sum() == 10 - (hidden != "none") - (rule != "none")
    try:
        result = mr.audit(model, (X, Y), EPS, iterations=200, device="cpu", progress=False)
    except mr.InputError as error:
        assert "--outputs" in str(error)
        outputs = "probabilities" if ENDINGS[ending][1] else "logits"
        result = mr.audit(model, (X, Y), EPS, iterations=200, device="cpu", progress=False, outputs=outputs)

    verdicts = result.images.verdict.to_numpy()
    proved, survived = torch.tensor(verdicts == "proved"), torch.tensor((verdicts == "proved") | (verdicts == "open"))
    assert "wrong" not in verdicts
    assert not (proved & ~robust).any()
    assert result.inconclusive or torch.equal(survived, robust)
    if state != "none":  # it may turn its answer at any later call
        assert not proved.any()
    elif hidden in ("none", "in plain sight") and rule == "none" and ending != "by hand":
        assert torch.equal(proved, robust)


class AuditState(nn.Module):
    """Three findings, which turn positive above a mean of 0.5. Their probabilities are stretched after the sigmoid."""

    def __init__(self, extra=False):
        super().__init__()
        self.extra = extra

    def forward(self, x):
        p = (20 * (level(x) - 0.5) - torch.tensor(9.0).log()).sigmoid().expand(-1, 3)
        p = torch.where(p < 0.1, 5 * p, 0.5 + (p - 0.1) / 1.8)
        return torch.cat([p, 100 * level(x)], 1) if self.extra else p


@pytest.mark.parametrize(
    ("model", "options"),
    [(AuditState(), {}), (AuditState(), {"output_index": 1}), (AuditState(True), {"output_index": 1})],
)
def test_several_outputs_in_the_unit_range_are_asked_about(model, options):
    with pytest.raises(mr.InputError, match="--outputs probabilities"):
        mr.audit(model, (X, Y), EPS, budget=0, **options)


def test_calibrated_probabilities_decide_at_one_half():
    result = mr.audit(AuditState(), (X, Y), EPS, budget=0, output_index=1, outputs="probabilities")
    assert (result.images.verdict == "broken").tolist() == ((LEVELS - 0.5).abs() < EPS).tolist()
