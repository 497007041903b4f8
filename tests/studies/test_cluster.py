import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

import medrobust as mr
from tests.helpers import stored

pytest.importorskip("ray")


def holder_of(lock):
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if any(link.readlink() == lock for link in (process / "fd").iterdir() if link.is_file()):
                return int(process.name)
    return None


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="finds the worker through /proc")
def test_a_worker_killed_in_the_middle_loses_nothing(phantoms, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or other tests starve the workers
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Even so, Ray asks the cloud providers' metadata addresses as it starts. A closed local port takes those requests.
    for name, value in (("http_proxy", "http://127.0.0.1:9"), ("no_proxy", "localhost,127.0.0.1")):
        monkeypatch.setenv(name, value)
    options = {"repeats": 1, "epochs": 30, "audit_eps": "4/255", "quick": True, "iterations": 20, "device": "cpu"}
    study = partial(mr.study, phantoms, "nominal,fgsm", mr.Threat(4 / 255), **options)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker, so that sums are taken in the same order
    try:
        study(out=tmp_path / "alone")
    finally:
        torch.set_num_threads(threads)
    folder = (tmp_path / "ray/models/fgsm/0").resolve()

    def kill():
        while not (folder / "checkpoint.pt").exists() and not (tmp_path / "over").exists():
            time.sleep(0.01)
        while not (worker := holder_of(folder / ".lock")) and not (tmp_path / "over").exists():
            pass
        os.kill(worker, signal.SIGKILL)
        return (folder / "model.safetensors").exists()

    with ThreadPoolExecutor(1) as killer:
        was_finished = killer.submit(kill)
        try:
            result = study(out=tmp_path / "ray", ray=True)
        finally:
            (tmp_path / "over").touch()
    assert not was_finished.result()
    assert result.passed and result.run["device"].startswith("Ray workers on CPU")
    assert stored(tmp_path / "ray") == stored(tmp_path / "alone")


def test_a_gpu_worker_is_never_reused():
    from medrobust.studies.cluster import _as_task

    # Ray takes max_calls only where the task is defined, and has no public way to read it back.
    assert _as_task(lambda: None, "cuda")._max_calls == 1
