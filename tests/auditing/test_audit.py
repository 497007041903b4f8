import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchattacks
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import medrobust as mr
from medrobust.attacks.base import AttackResult
from medrobust.auditing.stages.eps_search import EpsSearch
from medrobust.models.margin import margin
from tests.helpers import attack_only, batch, linear


def figure(result, test, metric="accuracy"):
    return result.summary.query("test == @test and metric == @metric").value.to_numpy()


@given(st.lists(st.tuples(st.floats(-1, 12), st.sampled_from([0, 0.01, 0.5, 1, 3, np.nan])), min_size=1, max_size=20))
def test_the_search_finds_each_threshold_and_never_attacks_above_a_break(images):
    distance, slope = torch.tensor(images, dtype=torch.float64).T.contiguous()
    grid, broken_at, tried = torch.arange(1.0, 11, dtype=torch.float64), torch.full_like(distance, np.inf), set()
    search = EpsSearch(grid, distance, slope, torch.full((len(distance),), -1), torch.where(distance > 0, 10, 0))
    for rows, eps_indices in search.probes(4):
        eps = grid[eps_indices]
        pairs = set(zip(rows.tolist(), eps.tolist(), strict=True))
        assert (eps < broken_at[rows]).all()
        assert (distance[rows] > 0).all()
        assert not pairs & tried
        tried.update(pairs)
        broken_at[rows] = torch.where(eps >= distance[rows], eps, broken_at[rows])
        never = torch.zeros(len(rows), dtype=torch.bool)
        search.update(rows, eps_indices, AttackResult(None, distance[rows] - eps, never, never))
    assert torch.equal(search.first_break, torch.searchsorted(grid, distance))


@pytest.mark.parametrize(("norm", "dual", "scale"), [("linf", 1, 0.01), ("l2", 2, 0.03), ("l1", np.inf, 0.05)])
@pytest.mark.parametrize("outputs", [1, 2])
def test_verdicts_on_a_linear_model_are_the_exact_ones(norm, dual, scale, outputs):
    model, (x, y) = linear(classes=outputs).double(), batch(300, 1, 4, dtype=torch.float64)
    x, weight, grid = 0.25 + x / 2, model[1].weight.detach(), [scale * k for k in range(1, 6)]
    model[1].bias.data = -weight.sum(1) / 2
    distance = margin(model(x), y).detach() / (weight[0] - (weight[1] if outputs == 2 else 0)).norm(p=dual)
    result = attack_only(model, (x, y), grid, norm=norm)
    for eps in grid:
        expected = np.select([distance <= 0, distance <= eps], ["wrong", "broken"], "open")
        assert result.images.query("eps == @eps").verdict.tolist() == expected.tolist()
    assert set(result.images.verdict) == {"wrong", "broken", "open"}
    assert figure(result, "worst", "sensitivity") == pytest.approx(
        [(distance[y == 1] > e).numpy().mean() for e in grid]
    )


def test_the_curve_is_no_higher_than_torchattacks_at_each_eps(more_phantoms):
    model = mr.train(more_phantoms, "fgsm", mr.Threat(4 / 255), epochs=8, batch_size=32, device="cpu")
    x, y = more_phantoms.split("test").tensors()
    x, y = x[:100], y[:100]
    grid = [0.01 * k for k in range(1, 11)]
    attacks = [torchattacks.PGD(model, eps, eps / 5, 10, random_start=False) for eps in grid]
    theirs = np.array([(model(attack(x, y)).argmax(1) == y).float().mean() for attack in attacks])
    assert theirs[0] > 0.6 > 0.3 > theirs[-1]
    assert (figure(attack_only(model, (x, y), grid), "pgd") <= theirs + 0.005).all()


def test_the_tables_have_the_documented_columns(trained, phantoms):
    result = attack_only(trained, phantoms, ["1/255", 0, 0.001])
    assert list(result.summary) == ["model", "repeat", "test", "eps", "metric", "value", "ci_low", "ci_high"]
    assert list(result.images) == ["model", "repeat", "image", "label", "eps", "verdict", "by"]
    assert set(result.summary.test) == {"clean", "fgsm", "pgd", "worst"}
    assert set(result.summary.metric) == {
        "accuracy",
        "balanced_accuracy",
        "sensitivity",
        "specificity",
        "auc",
        "hidden",
        "faked",
        "missed",
        "false_alarm",
    }
    assert result.images.image.tolist() == phantoms.split("test").rows.image.tolist() * 2
    assert (figure(result, "worst") <= np.minimum(figure(result, "fgsm"), figure(result, "pgd"))).all()


@pytest.mark.parametrize("form", ["dataset", "other size", "tensors", "wrapped"])
def test_images_that_were_learned_from_are_never_scored(trained, phantoms, phantoms_path, form):
    source = mr.load_dataset(phantoms_path, size=20) if form == "other size" else phantoms
    everything = replace(source, rows=source.rows.assign(split=""))
    model = nn.Sequential(trained) if form == "wrapped" else trained
    entry = attack_only(model, everything.tensors() if form == "tensors" else everything, 0.01).run["models"][0]
    assert (entry["test_images"], entry["left_out_as_trained_on"]) == (80, 256 + 48)


def test_other_images_of_a_training_patient_are_left_out(trained, phantoms):
    model = copy.deepcopy(trained)
    model.record = replace(model.record, groups=frozenset({"p0"}))
    rows = phantoms.rows.assign(group=[f"p{number % 4}" for number in range(len(phantoms))])
    assert attack_only(model, replace(phantoms, rows=rows), 0.01).run["models"][0]["test_images"] == 60


def test_only_training_images_is_an_error_and_no_record_is_unknown_overlap(trained, phantoms):
    with pytest.raises(mr.InputError, match="trained on all 256"):
        attack_only(trained, phantoms.split("train"), 0.01)
    assert attack_only(trained.network, phantoms, 0.01).run["models"][0]["left_out_as_trained_on"] is None


def test_classes_are_matched_by_name(trained, phantoms):
    reversed_ = replace(phantoms, classes=phantoms.classes[::-1])
    assert attack_only(trained, reversed_, 0.01).summary.equals(attack_only(trained, phantoms, 0.01).summary)
    with pytest.raises(mr.InputError, match="knows only 'normal', 'nodule'"):
        attack_only(trained, replace(phantoms, rows=phantoms.rows.assign(label="cat")), 0.01)


def test_a_model_in_training_mode_is_audited_in_evaluation_mode_and_left_alone(trained, phantoms):
    model = copy.deepcopy(trained).train()
    state = torch.get_rng_state()
    assert attack_only(model, phantoms, 0.02).summary.equals(attack_only(trained, phantoms, 0.02).summary)
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(a, b) for a, b in zip(model.buffers(), trained.buffers(), strict=True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"eps": 0}, "above zero"), ({"eps": 8}, "8/255"), ({"attacks": "deepfool"}, "fgsm"), ({"steps": 0}, "steps")],
)
def test_bad_settings_are_refused(trained, phantoms, options, cause):
    with pytest.raises(mr.InputError, match=cause):
        attack_only(trained, phantoms, **{"eps": 0.01} | options)


def test_without_a_test_split_or_a_record_the_declared_training_images_are_not_audited(trained, phantoms):
    data, model = (
        phantoms.subset(phantoms.rows.split.ne("test").to_numpy()),
        mr.Preprocessed(trained.network, "0.5/0.25"),
    )
    assert attack_only(model, data, 0.01).run["models"][0]["test_images"] == 48
    entry = attack_only(model, data, 0.01, sensitivity=0.9).run["models"][0]
    assert entry["test_images"] + entry["fitted_on"] == 48
