from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from pydicom import uid
from pydicom.pixels import apply_modality_lut, apply_voi_lut

import medrobust as mr

SHIPPED = Path(pydicom.__file__).parent / "data" / "test_files"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_dicom(path, pixels, bits=12, interpretation="MONOCHROME2", syntax=None, **elements):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    file.set_pixel_data(pixels, interpretation, bits)
    file.update(elements)
    if syntax and syntax.is_compressed:
        file.compress(syntax)
    elif syntax:
        file.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def ramp(seed=0, side=40):
    return np.random.default_rng(seed).integers(500, 1500, (side, side)).astype(np.uint16)


def assert_shows(path, expected, **options):
    assert np.abs(mr.read_image(path, **options)[0].numpy() - expected).max() < 1e-5


@pytest.mark.parametrize(
    "syntax", [None, uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.DeflatedExplicitVRLittleEndian]
)
def test_with_no_window_the_stored_range_is_black_to_white(tmp_path, syntax):
    assert_shows(write_dicom(tmp_path / "a", ramp(), syntax=syntax), ramp() / 4095)
    assert_shows(
        write_dicom(tmp_path / "a", ramp(), 12, "MONOCHROME1", syntax, PresentationLUTShape="INVERSE"),
        1 - ramp() / 4095,
    )


@pytest.mark.parametrize("side", [40, 300])  # by arithmetic, and by a table
def test_ct_is_rescaled_and_then_windowed_as_the_standard_says(tmp_path, side):
    stored = ramp(0, side).astype(np.int16) - 1000
    units, scale = 2.0 * stored - 24, {"Modality": "CT", "RescaleSlope": 2, "RescaleIntercept": -24}
    assert_shows(write_dicom(tmp_path / "a", stored, 16, **scale), (units + 1024) / 4095)
    path = write_dicom(tmp_path / "a", stored, 16, **scale, WindowCenter=[40, 9], WindowWidth=[400, 9])
    assert_shows(path, ((units - 39.5) / 399 + 0.5).clip(0, 1))
    assert_shows(path, ((units + 1350) / 1500).clip(0, 1), window=(-600, 1500))
    path = write_dicom(tmp_path / "a", stored, 16, **scale, WindowCenter=40, WindowWidth=400, VOILUTFunction="SIGMOID")
    assert_shows(path, 1 / (1 + np.exp(-4 * (units - 40) / 400)))


@pytest.mark.parametrize(("name", "transform"), [("mlut_18.dcm", apply_modality_lut), ("vlut_04.dcm", apply_voi_lut)])
def test_lookup_tables_agree_with_pydicom(shared, name, transform):
    file = pydicom.dcmread(path := shared / "inputs" / "dicom" / name)
    assert_shows(path, transform(file.pixel_array, file) / 65535)


def test_every_single_frame_that_pydicom_ships_decodes():
    # These are damaged on purpose.
    damaged = {"MR_truncated.dcm", "badVR.dcm", "JPEG2000-embedded-sequence-delimiter.dcm"}
    decoded, failed = 0, {}
    for path in sorted(set(SHIPPED.glob("*.dcm")) - {SHIPPED / name for name in damaged}):
        file = pydicom.dcmread(path, force=True)
        if "PixelData" in file and "Rows" in file and int(file.get("NumberOfFrames") or 1) == 1:
            try:
                decoded += mr.read_image(path).shape[1:] == (file.Rows, file.Columns)
            except mr.InputError as error:
                failed[path.name] = str(error)
    assert not failed
    assert decoded >= 45


def test_one_picture_in_every_encoding_is_the_same():
    images = [mr.read_image(path) for path in SHIPPED.glob("MR_small*.dcm")]
    assert len(images) >= 7
    assert all(torch.equal(image, images[0]) for image in images)


def test_patients_come_from_the_header_unless_it_is_a_placeholder(tmp_path):
    for number, (split, patient) in enumerate(
        [("train", "7"), ("train", "007"), ("test", "7"), ("train", "ANONYMOUS"), ("test", "ANONYMOUS")]
    ):
        write_dicom(tmp_path / split / "normal" / f"1.2.840.{number}", ramp(number), PatientID=patient)
    rows = mr.load_dataset(tmp_path, size=16).rows
    assert sorted(zip(rows.split, rows.group, strict=True)) == [
        ("test", ""),
        ("test", "7"),
        ("train", ""),
        ("train", "007"),
    ]


def test_the_window_is_kept_with_the_model_and_used_by_predict_and_audit(tmp_path):
    for number in range(30):
        write_dicom(
            tmp_path / "data" / ("normal", "ill")[number % 2] / f"{number}.dcm", ramp(number) + 90 * (number % 2)
        )
    data = mr.load_dataset(tmp_path / "data", size=8, window="1000,400")
    mr.train(data, "nominal", epochs=20, out=tmp_path / "run")
    model, files = (
        mr.load_model(tmp_path / "run" / "model.safetensors"),
        [tmp_path / "data" / name for name in data.rows.image],
    )
    assert np.allclose(mr.predict(model, files).iloc[:, 2:], model(data.images()).softmax(1).detach(), atol=1e-6)
    audits = [
        mr.audit(model, d, 0.01, quick=True, budget=0) for d in (data, mr.load_dataset(tmp_path / "data", size=8))
    ]
    assert audits[0].run["models"][0]["test_digest"] == audits[1].run["models"][0]["test_digest"]
    with pytest.raises(mr.InputError, match="trained with the window 1000,400"):
        mr.audit(model, mr.load_dataset(tmp_path / "data", size=8, window="900,500"), 0.01)
