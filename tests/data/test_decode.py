import csv

import numpy as np
import pytest
import torch
from PIL import Image

import medrobust as mr
from medrobust.data.decode import prepare
from tests.helpers import noise, write_image


def test_grey_in_any_form_is_the_same_picture(tmp_path):
    grey = Image.fromarray(noise(0))
    forms = {"a.png": grey, "b.bmp": grey, "c.png": grey.convert("RGB"), "d.png": grey.convert("RGBA")}
    forms |= {"e.png": grey.convert("P"), "f.tif": Image.fromarray(noise(0).astype(np.uint16) * 257)}
    for name, image in forms.items():
        image.save(tmp_path / name)
        assert torch.equal(mr.read_image(tmp_path / name), torch.from_numpy(noise(0))[None] / 255), name


def test_colour_keeps_its_channel_order(tmp_path):
    image = mr.read_image(write_image(tmp_path / "a.png", 1, (5, 7, 3)))
    assert torch.equal(image, torch.from_numpy(noise(1, (5, 7, 3))).permute(2, 0, 1) / 255)


@pytest.mark.parametrize(("dtype", "top"), [(np.uint8, 255), (np.uint16, 65535)])
def test_resizing_is_antialiased_bilinear_at_the_same_depth(dtype, top):
    picture = np.random.default_rng(0).integers(0, top, (3, 40, 57)).astype(dtype)
    expected = torch.nn.functional.interpolate(torch.tensor(picture * 1.0)[None], 16, mode="bilinear", antialias=True)
    found = prepare(picture, 16, grey=False)
    assert found.dtype == dtype
    assert np.abs(found - expected[0].numpy()).max() <= 1.01


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"<html>", "not a PNG"), (bytes(128) + b"DICM", "DICOM"), (None, "truncated")],
)
def test_unreadable_files_are_refused_by_name(tmp_path, content, cause):
    path = write_image(tmp_path / "bad.png", 0, (64, 64))
    path.write_bytes(path.read_bytes()[:2000] if content is None else content)
    with pytest.raises(mr.InputError, match=rf"bad\.png.*{cause}"):
        mr.read_image(path)


def test_no_sample_image_is_misread(shared):
    folder, read = shared / "inputs" / "images", 0
    for case in csv.DictReader((folder / "cases.csv").read_text(encoding="utf-8").splitlines()):
        is_dicom = case["file"].endswith(".dcm") or "." not in case["file"]
        try:
            image = mr.read_image(folder / case["file"])
        except mr.InputError as error:
            assert case["file"] in str(error)
            assert case["expected"] != "same-as-reference" or is_dicom, error
            continue
        assert case["expected"] != "refusal", case["file"]
        difference = 255 * (image - mr.read_image(folder / case["reference"])).abs()
        assert difference.mean() <= float(case["tolerance"]), case["file"]
        read += 1
    assert read >= 17
