import json
import shutil

import pytest
import torch

import medrobust as mr
from medrobust.data.sources.phantoms import write_phantoms
from tests.helpers import assert_same_results

THREAT = mr.Threat(0.02, "l2")


def test_a_study_is_repeated_from_its_run_json(phantoms, tmp_path):
    methods = {"fgsm": {"epochs": 2}, "nominal": {}}
    first = mr.study(
        phantoms, methods, THREAT, repeats=1, seed=3, resplit=True, epochs=1, iterations=20, quick=True, out=tmp_path
    )
    assert_same_results(mr.repeat(tmp_path / "run.json", tmp_path / "again"), first)
    with pytest.raises(mr.InputError, match="the run itself"):
        mr.repeat(tmp_path, tmp_path)


def test_training_and_hardening_are_repeated(phantoms, tmp_path):
    mr.train(phantoms, "fgsm", THREAT, epochs=1, learning_rate=0.002, out=tmp_path / "a")
    mr.repeat(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()
    start = mr.load_model(tmp_path / "a/model.safetensors")
    _, first = mr.harden(start, phantoms, "fgsm", THREAT, epochs=1, quick=True, budget=0, out=tmp_path / "c")
    assert_same_results(mr.repeat(tmp_path / "c")[1], first)


def test_files_may_move_but_not_change(trained, phantoms_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(phantoms_path, "scans.npz")
    torch.save(trained.network.state_dict(), "weights.pt")
    model = mr.Preprocessed(mr.load_model("weights.pt", arch="small-cnn", size=16), "0.5/0.25")
    first = mr.audit({"mine": model}, mr.load_dataset("scans.npz"), "4/255", threshold=0.4, budget=0, out="audit")
    monkeypatch.chdir("audit")
    (tmp_path / "weights.pt").rename("moved.pt")
    with pytest.raises(mr.InputError, match=r"weights\.pt"):
        mr.repeat("run.json")
    write_phantoms(tmp_path / "scans.npz", size=16, train=8, val=8, test=8)
    with pytest.raises(mr.InputError, match="another data"):
        mr.repeat("run.json", model_paths=["moved.pt"])
    assert_same_results(mr.repeat("run.json", model_paths=["moved.pt"], data_path=phantoms_path), first)


def test_what_was_never_a_file_is_asked_for_and_names_no_patient(trained, phantoms, tmp_path):
    data, groups = phantoms.split("test").tensors(), [f"Patient-{row // 2}" for row in range(80)]
    first = mr.audit(trained, data, 0.02, groups=groups, quick=True, budget=0, out=tmp_path)
    assert "Patient" not in (tmp_path / "run.json").read_text()
    with pytest.raises(mr.InputError, match=r"groups=\.\.\."):
        mr.repeat(tmp_path, model=trained, data=data)
    assert_same_results(mr.repeat(tmp_path, model=trained, data=data, groups=groups), first)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], "not written by medrobust"),
        ({"format_version": 99}, "newer medrobust"),
        ({"format_version": 1}, "does not record the call"),
        ({"format_version": 1, "call": {"function": "eval", "arguments": {}}}, "damaged"),
        ({"format_version": 1, "call": {"function": "study", "arguments": {}}}, "damaged"),
        ({"format_version": 1, "call": {"function": "study", "arguments": {"data": 1, "ray": "x:1"}}}, "'ray'"),
    ],
)
def test_a_bad_record_is_refused(tmp_path, content, cause):
    (tmp_path / "run.json").write_text(json.dumps(content))
    with pytest.raises(mr.InputError, match=cause):
        mr.repeat(tmp_path)


def test_a_recorded_option_that_played_no_part_does_not_stop_a_repeat(phantoms, tmp_path):
    first = mr.train(phantoms, "fgsm", THREAT, epochs=1, out=tmp_path)
    log = json.loads((tmp_path / "training.json").read_text())
    log["call"]["arguments"] |= {"temper": 0.3, "classes": "a,b"}
    (tmp_path / "training.json").write_text(json.dumps(log))
    assert torch.equal(mr.repeat(tmp_path).network[0].weight, first.network[0].weight)
