import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from pydicom import uid
from pydicom.pixels import apply_modality_lut, apply_presentation_lut, apply_voi_lut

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


def lookup(first, entries, vr="US", bits=16):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", vr, [len(entries) % 65536, first, bits])
    item.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [item]


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("dtype", "intercept", "first", "vr"),
    [
        (np.uint16, -1024, -1024, "SS"),
        (np.uint16, -1024, 65536 - 1024, "US"),  # as a converter from an implicit VR writes it
        (np.int16, -1024, -1024, "SS"),
        (np.int16, 40000, 40000, "US"),
        (np.uint16, 40000, 40000, "US"),
    ],
)
def test_a_voi_table_starts_below_zero_if_its_input_can(tmp_path, syntax, dtype, intercept, first, vr):
    elements = {
        "RescaleSlope": 1,
        "RescaleIntercept": intercept,
        "VOILUTSequence": lookup(first, 16 * np.r_[:4096], vr),
    }
    assert_shows(write_dicom(tmp_path / "a", ramp().astype(dtype), syntax=syntax, **elements), 16 * ramp() / 65535)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_a_modality_table_takes_the_sign_of_the_pixels_and_gives_none(tmp_path, syntax):
    modality, voi = lookup(-1000, 40000 + np.r_[:2000], "SS"), lookup(40000, np.r_[:40000])
    stored = ramp().astype(np.int16) - 1000
    path = write_dicom(tmp_path / "a", stored, syntax=syntax, ModalityLUTSequence=modality, VOILUTSequence=voi)
    assert_shows(path, ramp() / 65535)


def test_an_eight_bit_voi_table_may_have_more_than_256_entries(tmp_path):
    path = write_dicom(tmp_path / "a", ramp(), VOILUTSequence=lookup(0, np.r_[:4096] // 16, bits=8))
    assert_shows(path, ramp() // 16 / 255)


def test_a_negative_slope_turns_the_range_round(tmp_path):
    scale = {"RescaleSlope": -2, "RescaleIntercept": 100}
    assert_shows(write_dicom(tmp_path / "a", ramp(), **scale), 1 - ramp() / 4095)
    assert_shows(write_dicom(tmp_path / "a", ramp(), 12, "MONOCHROME1", **scale), ramp() / 4095)


@pytest.mark.parametrize("side", [40, 300])
@pytest.mark.parametrize("interpretation", ["MONOCHROME1", "MONOCHROME2"])
def test_padding_is_black_whatever_the_window(tmp_path, side, interpretation):
    stored = ramp(0, side)
    shades = stored / 2000 if interpretation == "MONOCHROME2" else 1 - stored / 2000
    for ends in ([700], [700, 900], [900, 700]):
        elements = dict(zip(["PixelPaddingValue", "PixelPaddingRangeLimit"], ends, strict=False))
        path = write_dicom(tmp_path / "a", stored, 12, interpretation, **elements)
        assert_shows(path, np.where((stored >= min(ends)) & (stored <= max(ends)), 0, shades), window=(1000, 2000))


def test_padding_may_be_negative_or_not_a_number(tmp_path):
    file = pydicom.dcmread(write_dicom(path := tmp_path / "a", np.array([[-2000, 0]], np.int16)))
    for vr, value in (("SS", -2000), ("US", 65536 - 2000)):
        file.add_new("PixelPaddingValue", vr, value)
        file.save_as(path)
        assert_shows(path, [[0, 2048 / 4095]])
    del file.PixelData, file.PixelPaddingValue, file.BitsStored, file.HighBit, file.PixelRepresentation
    for value in (np.nan, 9e9):
        file.BitsAllocated, file.FloatPixelPaddingValue = 32, value
        file.FloatPixelData = np.array([value, 0.25], "<f4").tobytes()
        file.save_as(path)
        assert_shows(path, [[0, 0.25]])


@pytest.mark.parametrize("interpretation", ["MONOCHROME1", "MONOCHROME2"])
def test_a_presentation_table_has_the_last_word(tmp_path, interpretation):
    stored, curve = np.array([[0, 1365, 2730, 4095]], np.uint16), lookup(0, 1023 * np.linspace(1, 0, 256) ** 2, bits=10)
    path = write_dicom(tmp_path / "a", stored, 12, interpretation, PresentationLUTSequence=curve)
    assert_shows(path, np.array([[1023, 454, 113, 0]]) / 1023)
    assert_shows(path, apply_presentation_lut(stored, pydicom.dcmread(path)) / 1023)


def test_reading_silences_nothing_for_the_rest_of_the_process(tmp_path):
    write_dicom(tmp_path / "normal" / "a.dcm", ramp())
    code = """
import logging, sys, warnings, medrobust as mr
mr.load_dataset(sys.argv[1], size=8)
assert not [each for each in warnings.filters if "pydicom" in str(each) or "PIL" in str(each)]
assert logging.getLogger("pydicom").isEnabledFor(logging.WARNING)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_a_header_links_a_patient_however_it_is_written(tmp_path):
    for number, (split, patient) in enumerate([("train", "ab7"), ("train", "ab8"), ("test", "AB7"), ("test", "x")]):
        write_dicom(tmp_path / split / "normal" / f"{number}.dcm", ramp(number), PatientID=patient)
    assert mr.load_dataset(tmp_path, size=8).split("train").rows.group.tolist() == ["ab8"]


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
