"""The 95% intervals, on simulated patients whose images resemble each other."""

import numpy as np
import pytest
from scipy.stats import norm

from medrobust.metrics.auc import auc
from medrobust.metrics.classification import harms, metrics
from medrobust.metrics.confidence_intervals import Paired, paired_difference

TRIALS = 1500
DESIGNS = [(40, 1, 0.0), (300, 1, 0.0), (30, 6, 0.7), (120, 4, 0.5)]


def cohort(random, patients, most_images, likeness):
    """Each image's patient, label and standard normal noise."""
    units = np.repeat(np.arange(patients), random.integers(1, most_images + 1, patients))

    def noise():
        return likeness**0.5 * random.normal(size=patients)[units] + (1 - likeness) ** 0.5 * random.normal(
            size=len(units)
        )

    return units, (units % 3 == 0).astype(int), noise


def assert_covers(trial):
    """`trial(random)` gives an estimate and its truth, which varies so that no one lucky value decides."""
    random = np.random.default_rng(0)
    results = (trial(random) for _ in range(TRIALS))
    # The simulation's own error is 0.6 points.
    assert 0.935 <= np.mean([estimate.low <= truth <= estimate.high for estimate, truth in results]) <= 0.99


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "sensitivity"])
def test_shares(design, metric):
    def trial(random):
        (units, labels, noise), truth = cohort(random, *design), random.uniform(0.3, 0.95)
        return metrics(noise() < norm.ppf(truth), labels, units, "ab", "b")[metric], truth

    assert_covers(trial)


@pytest.mark.parametrize("design", DESIGNS)
def test_harms_by_patient(design):
    def trial(random):
        (units, labels, _), truth = cohort(random, *design), random.uniform(0.05, 0.7)
        flipped = (random.random(design[0]) < truth)[units] & (np.diff(units, prepend=-1) > 0)
        return harms(np.ones(len(units), bool), ~flipped, labels == 1, units, 2)["hidden"], truth

    assert_covers(trial)


@pytest.mark.parametrize("design", DESIGNS)
def test_auc(design):
    def trial(random):
        (units, labels, noise), truth = cohort(random, *design), random.uniform(0.3, 0.95)
        return auc(noise() + labels * 2**0.5 * norm.ppf(truth), labels == 1, units), truth

    assert_covers(trial)


@pytest.mark.parametrize("design", DESIGNS)
def test_paired_differences(design):
    def trial(random):
        (units, labels, noise), second = cohort(random, *design), random.uniform(0.5, 0.85)
        difficulty = noise()
        hits = difficulty < norm.ppf(0.8), 0.8 * difficulty + 0.6 * noise() < norm.ppf(second)
        return paired_difference([Paired(*hits, labels, units)]), 0.8 - second

    assert_covers(trial)


@pytest.mark.parametrize(("tested", "luck"), [(1, 0), (1, 0.4), (0.5, 0), (0.5, 0.4)])
def test_paired_differences_over_repeats(tested, luck):
    """Each repeat tests all of the patients, or a drawn share of them. Training moves each model by `luck`."""
    random, covered, widths = np.random.default_rng(0), [], []
    for _ in range(500):
        (units, labels, noise), level = cohort(random, 120, 4, 0.5), random.uniform(0, 1)
        difficulty, repeats = noise(), []
        other = 0.8 * difficulty + 0.6 * noise()
        for _ in range(5):
            rows = (random.random(120) < tested)[units]
            hits = difficulty < 0.8 + luck * random.normal(), other < level + luck * random.normal()
            repeats.append(Paired(hits[0][rows], hits[1][rows], labels[rows], units[rows]))
        estimate, scale = paired_difference(repeats), np.hypot(1, luck)
        covered.append(estimate.low <= norm.cdf(0.8 / scale) - norm.cdf(level / scale) <= estimate.high)
        widths.append(estimate.high - estimate.low)
    assert np.mean(covered) >= 0.935
    assert np.mean(widths) < (0.5 if luck else 0.25)


def test_the_same_outcome_in_every_repeat_is_no_more_evidence():
    images = np.arange(200)
    pair = Paired(images < 150, images < 140, images % 2, images)
    assert paired_difference([pair] * 10) == pytest.approx(paired_difference([pair]))
    assert paired_difference([pair]).low > 0  # 10 discordant images to 0: McNemar's exact p is 0.002
