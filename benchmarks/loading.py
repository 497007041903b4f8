"""Ten epochs of images from files, beside torchvision's ImageFolder and MONAI's loader, which must be importable.

python -m benchmarks.loading FOLDER [--only jpeg,dicom]

It writes synthetic files into FOLDER once: 10,000 JPEGs of 600 x 450, and 1,000 DICOMs of 2,000 px (8 GB).
The peers decode again in every epoch, so one of theirs is timed, with a worker a core, and counted ten times.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import medrobust as mr
from benchmarks.timing import peak_megabytes, print_table, seconds

EPOCHS, SIZE, BATCH = 10, 224, 64
COUNTS = {"jpeg": 10_000, "dicom": 1000}


def write_files(folder, kind):
    import pydicom

    random = np.random.default_rng(0)
    grain = random.integers(0, 24, (450, 600, 3) if kind == "jpeg" else (2000, 2000), dtype=np.uint8)
    for number in range(COUNTS[kind]):
        path = folder / kind / ("normal", "disease")[number % 2] / f"{number}.{'jpg' if kind == 'jpeg' else 'dcm'}"
        coarse = random.integers(20, 220, (6, 8, 3), dtype=np.uint8)
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "jpeg":
            Image.fromarray(np.asarray(Image.fromarray(coarse).resize((600, 450), 2)) + grain).save(path, quality=90)
        else:
            file = pydicom.Dataset()
            file.SOPClassUID, file.PatientID = pydicom.uid.ComputedRadiographyImageStorage, str(number // 2)
            file.set_pixel_data(
                np.asarray(Image.fromarray(coarse[..., 0]).resize((2000, 2000), 2), np.uint16) * 16 + grain,
                "MONOCHROME2",
                12,
            )
            file.WindowCenter, file.WindowWidth = 2048, 4096
            file.save_as(path, enforce_file_format=True)
        if number < COUNTS[kind] // 10:
            (tenth := folder / f"{kind}-tenth" / path.parent.name).mkdir(parents=True, exist_ok=True)
            os.link(path, tenth / path.name)


def peer_epoch(folder, kind):
    if kind == "jpeg":
        from torchvision import datasets, transforms

        data = datasets.ImageFolder(
            folder, transforms.Compose([transforms.Resize((SIZE, SIZE)), transforms.ToTensor()])
        )
    else:
        from monai import data as monai_data
        from monai import transforms

        steps = [
            transforms.LoadImage(ensure_channel_first=True),
            transforms.Resize((SIZE, SIZE)),
            transforms.ScaleIntensityRange(0, 4095, 0, 1),
            transforms.ToTensor(track_meta=False),
        ]
        data = monai_data.Dataset(sorted(folder.glob("*/*.dcm")), transforms.Compose(steps))
    for _ in torch.utils.data.DataLoader(data, BATCH, shuffle=True, num_workers=os.cpu_count()):
        pass


def our_run(folder):
    data = mr.load_dataset(folder, size=SIZE)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(data)).split(BATCH):
            data.images(rows.numpy())


def first_load(folder):
    def load():
        with tempfile.TemporaryDirectory() as os.environ["MEDROBUST_CACHE"]:
            mr.load_dataset(folder, size=SIZE)

    return load


def compare(root, kind):
    write_files(root, kind)
    folder, tenth = root / kind, root / f"{kind}-tenth"
    first_load(tenth)()  # the imports
    with tempfile.TemporaryDirectory() as os.environ["MEDROBUST_CACHE"]:
        small, ours = seconds(lambda: our_run(tenth)), seconds(lambda: our_run(folder))
        again = seconds(lambda: mr.load_dataset(folder, size=SIZE).images(slice(BATCH)))
    theirs = EPOCHS * seconds(lambda: peer_epoch(folder, kind))
    peaks = (f"{peak_megabytes(first_load, part, calls=1):,.0f}" for part in (tenth, folder))
    return [
        f"{COUNTS[kind]:,} {kind}",
        f"{theirs:.0f}",
        f"{ours:.1f}",
        f"{theirs / ours:.1f}x",
        f"{again:.2f}",
        f"{small:.1f}",
        " / ".join(peaks),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="jpeg,dicom")
    arguments = parser.parse_args()
    header = ["files", "their s", "our s", "ratio", "second start, s", "a tenth of them, s", "peak MB, a tenth / all"]
    print_table(
        f"{EPOCHS} epochs at {SIZE} px", header, (compare(arguments.folder, kind) for kind in arguments.only.split(","))
    )


if __name__ == "__main__":
    main()
