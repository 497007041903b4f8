import errno
import multiprocessing
import os
import random
import signal
import time

import pandas as pd
import pytest
import torch

import medrobust as mr
from medrobust.cli import main
from medrobust.training.loop import Trainer
from tests.helpers import stored

THREAT = mr.Threat(4 / 255)


def command(data, out):
    options = "--methods fast,ibp --eps 8/255 --audit-eps 0.1/255,8/255 --repeats 1 --epochs 6 --iterations 60"
    return ["study", str(data), *options.split(), "--out", str(out)]


@pytest.fixture(scope="module")
def start():
    """Starts the command in a process of its own, with the imports already paid for."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs POSIX signals")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["medrobust.api.studies", "medrobust.report.page", "torch._dynamo", "scipy.stats"])

    def start(arguments):
        (process := context.Process(target=main, args=(arguments,))).start()
        return process

    start(["--version"]).join()
    return start


def test_a_study_killed_at_ten_random_moments_ends_as_an_unbroken_one(start, phantoms_path, tmp_path):
    started = time.monotonic()
    start(command(phantoms_path, tmp_path / "unbroken")).join()
    seconds, expected = time.monotonic() - started, stored(tmp_path / "unbroken")
    assert {"proved", "broken"} <= set(pd.read_csv(tmp_path / "unbroken/images.csv").verdict)

    moments, kills = random.Random(0), 0
    while kills < 10:  # a study may finish before all ten, and then another is begun
        out = tmp_path / f"after-{kills}"
        while True:
            process = start(command(phantoms_path, out))
            process.join(seconds * moments.uniform(0.05, 0.25) if kills < 10 else None)
            process.kill()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                break
            kills += 1
        assert process.exitcode == 0
        assert stored(out) == expected
        assert not [*out.rglob("*.part"), *out.rglob("checkpoint.pt"), *out.glob("models/*/*/progress/*/")]


def test_a_failed_model_is_reported_and_the_study_goes_on(phantoms, tmp_path, monkeypatch):
    step, made = Trainer.step, []

    def failing(self, number, *batch):
        if number == 0:
            made.append(self)
        if len(made) == 2:
            raise RuntimeError("an <odd> fault")
        return step(self, number, *batch)

    def study():
        methods = {"nominal": {}, "fgsm": {"epochs": 12, "batch_size": 32}, "pgd": {"learning_rate": 1e30}}
        return mr.study(phantoms, methods, THREAT, repeats=2, epochs=4, quick=True, budget=0, out=tmp_path)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", failing)
        result = study()
    assert [(f["model"], f["repeat"]) for f in result.run["failures"]] == [("fgsm", 0), ("pgd", 0), ("pgd", 1)]
    assert not result.passed
    page = (tmp_path / "report.html").read_text()
    assert "fgsm (incomplete)" in page and "an &lt;odd&gt; fault" in page and "the loss diverged" in page
    assert "held up best, fgsm" not in page and "± nan" not in page
    assert [failure["model"] for failure in study().run["failures"]] == ["pgd", "pgd"]
    with pytest.raises(mr.InputError, match=r"Every model .* diverged"):
        mr.study(phantoms, "nominal", THREAT, repeats=1, epochs=2, learning_rate=1e30)


def fail(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code, capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (KeyboardInterrupt, 130, "Interrupted. The same command goes on"),
        (torch.OutOfMemoryError, 2, "ran out of memory. Lower --batch-size"),
        ("disk", 2, "checkpoint.pt: No space left on device. Make room. The same command goes on"),
        ("nan", 2, "diverged in epoch 3. The model before it is"),
    ],
)
def test_a_fault_leaves_a_message_and_the_last_good_state(
    phantoms, phantoms_path, tmp_path, monkeypatch, capsys, fault, status, message
):
    arguments = ["train", str(phantoms_path), "--method", "nominal", "--epochs", "4", "--out", str(tmp_path)]
    step, good = Trainer.step, {}

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def faulty(self, number, x, y):
        if number == 2 * self.recipe.steps_per_epoch:
            good.update({name: tensor.clone() for name, tensor in self.model.state_dict().items()})
            if fault == "disk":
                while len(torch.load(tmp_path / "checkpoint.pt")["history"] if saved.exists() else ()) < 2:
                    time.sleep(0.01)
                patch.setattr(os, "fsync", full)
            elif fault == "nan":
                x = x * torch.nan
            else:
                raise fault
        return step(self, number, x, y)

    saved = tmp_path / "checkpoint.pt"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", faulty)
        code, text = fail(arguments, capsys)
    assert code == status and message in text
    assert not (tmp_path / "model.safetensors").exists()
    if fault == "nan":
        torch.testing.assert_close(mr.load_model(tmp_path / "last-good.safetensors").state_dict(), good, rtol=0, atol=0)

    code, text = fail(arguments, capsys)
    assert code == 0 and "resuming after epoch 2" in text
    found, expected = mr.load_model(tmp_path / "model.safetensors"), mr.train(phantoms, "nominal", epochs=4)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
