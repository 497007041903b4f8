import csv
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import medrobust as mr
from medrobust.data.images.decode import prepare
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
        try:
            image = mr.read_image(folder / case["file"])
        except mr.InputError as error:
            assert case["file"] in str(error)
            assert case["expected"] != "same-as-reference", error
            continue
        assert case["expected"] != "refusal", case["file"]
        difference = 255 * (image - mr.read_image(folder / case["reference"])).abs()
        assert difference.mean() <= float(case["tolerance"]), case["file"]
        read += 1
    assert read >= 30


def png(width, height, depth, colour, rows):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_sixteen_bit_colour_keeps_its_low_bits_through_the_cache(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 65536, (6, 6, 3)).astype(">u2")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/x.png").write_bytes(png(6, 6, 16, 2, b"".join(b"\0" + row.tobytes() for row in pixels)))
    found = mr.load_dataset(tmp_path, size=6).images()[0]
    assert np.array_equal((65535 * found).round().permute(1, 2, 0), pixels)


def test_a_window_says_what_twelve_bits_in_sixteen_mean(tmp_path):
    Image.fromarray(np.array([[0, 819, 4095]], np.uint16)).save(tmp_path / "a.png")
    with pytest.raises(mr.InputError, match="--window"):
        mr.read_image(tmp_path / "a.png")
    assert mr.read_image(tmp_path / "a.png", window="2047.5,4095").flatten().tolist() == pytest.approx([0, 0.2, 1])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.png", png(10_000, 10_000, 8, 0, b""), "the limit is 80,000,000"),
        ("a.png", png(100_000, 100_000, 8, 0, b""), "limit"),
        ("a.nii", bytes(344) + b"n+1\0" + bytes(99), "volume"),
        ("a.nii.gz", b"\x1f\x8b", "volume"),
    ],
    ids=["large", "huge", "nifti", "gzipped"],
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_huge_images_and_volumes_are_refused_before_decoding(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(mr.InputError, match=f"{name}.*{cause}"):
        mr.read_image(tmp_path / name)
