import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import medrobust as mr
from medrobust.files import locked

QUICK = {"quick": True, "budget": 0}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*.*")}


@pytest.fixture
def audit(trained, phantoms, tmp_path):
    return partial(mr.audit, model=trained, data=phantoms, eps=0.01, out=tmp_path, **QUICK)


def test_results_of_other_settings_are_refused_or_set_aside_but_never_lost(audit, trained, phantoms, tmp_path):
    audit()
    first = contents(tmp_path)
    for other, change in [
        ({"eps": 0.02}, r"eps was \[0.01\], now \[0.02\]"),
        ({"threshold": 0.3}, "threshold was None, now 0.3"),
        ({"model": mr.Preprocessed(trained, "0.1/2")}, "another model"),
        ({"data": phantoms.subset(phantoms.rows.index[:-1])}, "another data"),
    ]:
        with pytest.raises(mr.InputError, match=change):
            audit(**other)
    with pytest.raises(mr.InputError, match="came from audit"):
        mr.study(phantoms, "nominal", mr.Threat(0.01), out=tmp_path)
    assert contents(tmp_path) == first

    result = audit(eps=0.02, replace=True)
    assert contents(tmp_path / "earlier" / "1") == first
    assert json.loads((tmp_path / "run.json").read_text())["audit"]["eps"] == [0.02]
    result.save(tmp_path)
    assert not (tmp_path / "earlier" / "2").exists()


def test_results_that_record_no_call_are_set_aside(audit, tmp_path):
    audit()
    run = json.loads((tmp_path / "run.json").read_text())
    del run["call"]
    (tmp_path / "run.json").write_text(json.dumps(run))
    first = contents(tmp_path)
    audit(eps=0.02)
    assert contents(tmp_path / "earlier" / "1") == first


def test_a_study_may_grow_but_not_shrink(phantoms, tmp_path):
    study = partial(mr.study, phantoms, threat=mr.Threat(0.01), epochs=1, audit_eps=0.01, out=tmp_path, **QUICK)
    small, large = study("nominal", repeats=1), study("fgsm,nominal", repeats=2)
    assert len(large.run["models"]) == 4
    assert large.run["models"][1] == small.run["models"][0]
    with pytest.raises(mr.InputError, match="repeats was 2, now 1"):
        study("fgsm,nominal", repeats=1)


def test_two_runs_cannot_share_a_folder(audit, phantoms, tmp_path):
    train = partial(mr.train, phantoms, "nominal", epochs=1, out=tmp_path)
    study = partial(mr.study, phantoms, "nominal", mr.Threat(0.01), out=tmp_path)
    with locked(tmp_path), ThreadPoolExecutor(1) as other:
        for run in (audit, train, study):
            with pytest.raises(mr.InputError, match="in use by another run"):
                other.submit(run).result()
    assert not contents(tmp_path)
    (litter := tmp_path / ".checkpoint.pt.0123abcd.part").touch()
    train()
    assert not litter.exists()
