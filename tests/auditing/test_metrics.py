import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from medrobust.metrics.classification import has_collapsed, metrics
from medrobust.metrics.confidence_intervals import share


@given(st.integers(0, 60), st.integers(0, 60))
def test_independent_images_get_wilsons_interval(hits, misses):
    count = hits + misses + 1
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    assert share(np.arange(count) < hits, np.arange(count))[1:] == pytest.approx(tuple(expected), abs=1e-9)


@pytest.mark.parametrize("hits", [13, 20])
def test_copies_of_a_patient_do_not_narrow_the_interval(hits):
    correct, patients = np.arange(20) < hits, np.arange(20)
    copied, single = share(correct.repeat(5), patients.repeat(5)), share(correct, patients)
    assert copied.value == single.value
    assert 1 <= (copied.high - copied.low) / (single.high - single.low) < 1.15  # Student's t, for 20 patients


def test_intervals_cover_the_truth_when_patients_differ():
    random, covered = np.random.default_rng(0), []
    for _ in range(2000):
        patients = np.arange(120).repeat(random.integers(1, 6, 120))
        correct = random.random(len(patients)) < random.beta(0.7, 0.3, 120)[patients]
        estimate = metrics(correct, patients % 2, patients, ["a", "b"], "b")["balanced_accuracy"]
        covered.append(estimate.low <= 0.7 <= estimate.high)
    assert 0.93 <= np.mean(covered) <= 0.98


def test_metrics_follow_the_positive_class():
    labels, correct = np.array([0, 0, 0, 0, 1, 1]), np.array([1, 1, 1, 0, 1, 0], bool)
    found = {name: e.value for name, e in metrics(correct, labels, np.arange(6), ["sick", "well"], "sick").items()}
    assert found == pytest.approx(
        {"accuracy": 4 / 6, "balanced_accuracy": 0.625, "sensitivity": 0.75, "specificity": 0.5}
    )


def test_collapse_is_one_answer_for_every_class_not_a_rare_disease():
    labels = (np.arange(200) < 4).astype(int)
    assert has_collapsed(np.zeros(200, int), labels)
    assert not has_collapsed(labels, labels)
