import copy
import json

import pytest
import torch
from torch import nn

import medrobust as mr
from medrobust.cli import main
from medrobust.models.storage.file import weights_digest

THREAT = mr.Threat(0.01)


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("pgd", {"temper": 0.3}, "--temper is not an option of pgd.*steady"),
        ("steady", {"bound_weight": 0.5}, "--bound-weight is not an option of steady.*ibp"),
        ("ibp:l2", {"rivals": 1}, "--rivals.*arub"),
        ("pgd", {"classes": "a,b"}, "--classes.*--from"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(phantoms, method, options, cause):
    with pytest.raises(mr.InputError, match=cause):
        mr.train(phantoms, method, THREAT, **options)


def test_hardening_refuses_them_too(trained, phantoms):
    with pytest.raises(mr.InputError, match="--temper"):
        mr.harden(trained, phantoms, "pgd", THREAT, temper=0.3)
    with pytest.raises(mr.InputError, match="Leave --classes out"):
        mr.harden(trained, phantoms, "pgd", THREAT, classes=trained.classes[::-1])


def test_a_positive_class_that_contradicts_the_start_is_refused(trained, phantoms, phantoms_path):
    def train(start, data):
        return mr.train(data, "nominal", start=start, epochs=1)

    with pytest.raises(mr.InputError, match=r"positive class 'nodule', not 'normal'.*--positive"):
        train(trained, mr.load_dataset(phantoms_path, positive="normal"))
    assert train(trained, mr.load_dataset(phantoms_path, positive=1)).positive == "nodule"
    (other := copy.deepcopy(trained)).positive = "normal"
    assert train(other, phantoms).positive == "normal"  # a class that was only evident gives way


@pytest.mark.parametrize("option", ["--normalise none", "--budget 0", "--quick", "--no-transform-input", "--weights a"])
def test_the_command_refuses_options_that_need_a_model_to_start_from(phantoms_path, tmp_path, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["train", str(phantoms_path), "--eps", "0.01", "--out", str(tmp_path), *option.split()])
    assert "would be ignored" in capsys.readouterr().err


def test_finished_training_is_not_taken_for_that_of_another_start(trained, phantoms, tmp_path):
    def train(start):
        return mr.train(phantoms, "fgsm", THREAT, start=start, epochs=1, out=tmp_path)

    first = train(trained)
    assert torch.equal(train(copy.deepcopy(trained)).network[0].weight, first.network[0].weight)
    for name, value in (("threshold", 0.2), ("record", None), ("attachments", {"a": torch.ones(1)})):
        setattr(other := copy.deepcopy(trained), name, value)
        with pytest.raises(mr.InputError, match="other settings"):
            train(other)
    (other := copy.deepcopy(trained)).network[2] = nn.Tanh()
    with pytest.raises(mr.InputError, match="a model file cannot hold"):
        train(other)


def test_a_folder_of_the_first_release_knows_its_start_by_the_weights(trained, phantoms, tmp_path):
    first = mr.train(phantoms, "fgsm", THREAT, start=trained, epochs=1, out=tmp_path)
    log = json.loads((tmp_path / "training.json").read_text())
    del log["settings"]["start_file"]
    assert log["settings"]["start"] == weights_digest(trained.state_dict())[:16]
    (tmp_path / "training.json").write_text(json.dumps(log))
    again = mr.train(phantoms, "fgsm", THREAT, start=trained, epochs=1, out=tmp_path)
    assert torch.equal(again.network[0].weight, first.network[0].weight)
    with pytest.raises(mr.InputError, match="other settings"):
        mr.train(phantoms, "fgsm", THREAT, start=first, epochs=1, out=tmp_path)


@pytest.mark.gpu
def test_a_model_trained_on_a_gpu_takes_the_data_as_it_comes(phantoms, tmp_path):
    x, y = (tensor[:4] for tensor in phantoms.tensors())
    fresh, read_back = (mr.train(phantoms, "pvt", THREAT, epochs=1, device="cuda", out=tmp_path) for _ in range(2))
    assert torch.equal(fresh(x), read_back(x))
    assert mr.bounds.margin(fresh, x, y, THREAT, method="learned").isfinite().all()
    hardened, _ = mr.harden(fresh, phantoms, "fgsm", THREAT, epochs=1, quick=True, budget=0, device="cuda")
    assert hardened(x).device == x.device
