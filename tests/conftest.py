import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import medrobust as mr
from medrobust.data.sources.phantoms import write_phantoms
from medrobust.engine import frozen
from medrobust.models.storage.file import weights_digest

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MEDROBUST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def engine_on_tiny_inputs(monkeypatch):
    """Else most tests would be too small for the engine to take part."""
    monkeypatch.setattr(frozen, "_LEAST_IMAGE_PASSES", 0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def has_real_gpu():
    """A simulated one runs the same code, but has no streams, graphs or memory of its own."""
    try:
        return torch.cuda.mem_get_info()[1] > 0
    except RuntimeError:
        return False


@pytest.fixture(scope="session")
def shared():
    """Real data, kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the folder of real data beside the checkout")
    return folder


@pytest.fixture(scope="session")
def phantoms_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "phantoms.npz"
    write_phantoms(path, size=16, train=256, val=48, test=80)
    return path


@pytest.fixture(scope="session")
def phantoms(phantoms_path, private_cache):
    return mr.load_dataset(phantoms_path)


@pytest.fixture(scope="session")
def more_phantoms(tmp_path_factory, private_cache):
    """For tests of how good a model gets, which would be down to luck on the few above."""
    path = tmp_path_factory.mktemp("data") / "phantoms.npz"
    write_phantoms(path, size=16, train=1024, val=96, test=200)
    return mr.load_dataset(path)


@pytest.fixture(scope="session")
def trained(phantoms):
    """Shared between tests: copy it before changing it."""
    return mr.train(phantoms, "fgsm", mr.Threat(4 / 255), epochs=12, batch_size=32, device="cpu")


@pytest.fixture(autouse=True)
def trained_is_left_alone(request):
    """Else a test that changes it would fail some later test instead."""
    model = request.getfixturevalue("trained") if "trained" in request.fixturenames else None
    before = model and weights_digest(model.state_dict())
    yield
    assert model is None or (not model.training and weights_digest(model.state_dict()) == before)
