import copy
import csv
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch

from medrobust.evaluation.results import combine
from medrobust.report.narrative import Narrative
from medrobust.report.page import render
from tests.helpers import attack_only

HOSTILE = '=1+1<script>alert("x")</script> $\\frac{$'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_opens_with_the_measured_figures(trained, phantoms):
    result = attack_only(trained, phantoms, "4/255,16/255")
    page = Page(render(result))
    assert len(page.links) == 3 + 2 * 3
    assert all(link.startswith("data:image/") for link in page.links)
    clean, _, attacked = result.summary.query("metric == 'sensitivity' and test in ('clean', 'worst')").value
    opening = page.text[: page.text.index("As the perturbation grows")]
    assert f"finds {int(100 * clean + 1e-9)} of 100 images with nodule" in opening
    assert f"Under attack it finds {int(100 * attacked + 1e-9)}," in opening
    assert "16 grey levels" in opening
    assert "nothing here is a proof" in opening
    assert not any(name in page.text for name in result.images.image)


def test_examples_really_fool_the_model(trained, phantoms):
    examples = attack_only(trained, phantoms, "4/255,16/255").examples["model"]
    assert [example.label for example in examples] == [0, 1]
    for example in examples:
        answers = trained(torch.stack([torch.tensor(example.clean), torch.tensor(example.attacked)])).argmax(1)
        assert answers.tolist() == [example.label, example.answer]
        assert abs(example.attacked.astype(float) - example.clean).max() <= example.eps


def test_users_text_stays_text(trained, phantoms, tmp_path):
    model = copy.deepcopy(trained)
    model.classes, model.positive = ("normal", HOSTILE), HOSTILE
    rows = phantoms.rows.assign(label=phantoms.rows.label.replace("nodule", HOSTILE), image="@" + phantoms.rows.image)
    result = attack_only(model, replace(phantoms, rows=rows, name=HOSTILE), 0.05, name=HOSTILE)
    page = Page(result.save(tmp_path).read_text())
    assert "script" not in page.tags
    assert HOSTILE in page.text
    row = list(csv.DictReader((tmp_path / "images.csv").read_text().splitlines()))[1]
    assert (row["model"], row["image"], row["label"]) == (f"'{HOSTILE}", "'@test/1", f"'{HOSTILE}")


def test_a_collapsed_model_is_flagged_and_never_best(trained, phantoms):
    constant = copy.deepcopy(trained)
    constant.network[-1].bias.data[1] += 1000
    parts = [
        attack_only(model, phantoms, 0.1, name=name) for name, model in [("constant", constant), ("real", trained)]
    ]
    results = combine(parts, {})
    summary = Narrative(results)
    assert summary.value("constant", "balanced_accuracy", 0.1) == pytest.approx(0.5)
    assert summary.value("real", "balanced_accuracy", 0.1) < 0.5
    assert summary.ranking() == ["real"]
    assert not results.inconclusive
    text = Page(render(results)).text
    assert "constant collapsed" in text
    assert "no model does better than giving every image the same answer" in text


def test_a_test_set_of_one_class_claims_nothing_about_the_other(trained, phantoms):
    result = attack_only(trained, phantoms.subset((phantoms.rows.label == "normal").to_numpy()), 0.05)
    assert result.summary.query("metric == 'sensitivity'").value.isna().all()
    assert "no cases" in Page(render(result)).text
