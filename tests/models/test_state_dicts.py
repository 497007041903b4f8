import os

import pytest
import torch
import torchvision
from safetensors.torch import save_file

import medrobust as mr


@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0"])  # timm names the second one's layers otherwise
@pytest.mark.parametrize("form", ["bare", "parallel", "lightning", "safetensors"])
def test_a_state_dict_loads_as_people_save_it(tmp_path, name, form):
    network, x = torchvision.models.get_model(name, num_classes=1).eval(), torch.rand(2, 3, 32, 32)
    prefix = {"parallel": "module.", "lightning": "model._orig_mod."}.get(form, "")
    weights = {prefix + key: tensor for key, tensor in network.state_dict().items()}
    path = tmp_path / ("w.safetensors" if form == "safetensors" else "w.ckpt")
    if form == "lightning":
        torch.save({"epoch": 3, "state_dict": weights | {"criterion.pos_weight": torch.ones(1)}}, path)
    else:
        (save_file if form == "safetensors" else torch.save)(weights, path)
    assert torch.allclose(mr.load_model(path, arch=name, size=32)(x), network(x), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "fc.bias"}, "Missing.*fc.bias"),
        (lambda w: w | {"mean": torch.zeros(3)}, "Unexpected.*mean"),
        (lambda w: [1, 2], "no state dict"),
    ],
)
def test_loading_is_strict(tmp_path, change, cause):
    torch.save(change(torchvision.models.resnet18().state_dict()), tmp_path / "w.pt")
    with pytest.raises(mr.InputError, match=f"w.pt.*{cause}"):
        mr.load_model(tmp_path / "w.pt", arch="resnet18")


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, tmp_path / "w.pt")
    with pytest.raises(mr.InputError, match="Python objects"):
        mr.load_model(tmp_path / "w.pt", arch="resnet18")
    with pytest.raises(mr.InputError, match="--arch"):
        mr.load_model(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("0-255", [127.5] * 3),
        ("0.1,0.2,0.3/0.5", [0.8, 0.6, 0.4]),
        (([0.1], 2), [0.2] * 3),
        ("imagenet", [0.0655, 0.1964, 0.4178]),
    ],
)
def test_preprocessing(how, expected):
    x = torch.full((1, 3, 1, 1), 0.5)
    assert mr.Preprocessed(torch.nn.Flatten(), how)(x)[0].tolist() == pytest.approx(expected, abs=1e-3)
    assert mr.Preprocessed(torch.nn.Flatten(), how, bgr=True)(x)[0].tolist() == pytest.approx(expected[::-1], abs=1e-3)
    with pytest.raises(mr.InputError, match="Cannot read the normalisation"):
        mr.Preprocessed(torch.nn.Flatten(), "0.5/0")
