"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Data = Annotated[Path, Argument(metavar="DATA", help="Class folders, a label table, a .npz file or a MedMNIST name.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A model.safetensors file written by medrobust.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write to.")]

TrainingEps = Annotated[
    str | None,
    Option(metavar="E", help="The perturbation to train against, as 0.004 or 1/255. Pixels run from 0 to 1."),
]
Norm = Annotated[str, Option(metavar="linf|l2|l1", help="The ball that the perturbation lies in.")]
Attacks = Annotated[
    str | None,
    Option(
        metavar="A,A",
        help="Default: standard, the ensemble. Also fgsm, bim, pgd, apgd, square, minimum-norm, cw, jsma, universal "
        "and transfer. A:CLASS aims at a class.",
    ),
]
Quick = Annotated[bool, Option("--quick", help="PGD alone. Its figures may be too good.")]
Steps = Annotated[int, Option(metavar="N", help="Steps of each PGD attack in the audit.")]
Budget = Annotated[
    float | None,
    Option(
        metavar="SECONDS", help="Time for proofs, for each model. 0 skips them. Default: 0.1 an image, at least 30."
    ),
]

Preset = Annotated[str, Option(metavar="default|thesis", help="The training recipe.")]
Arch = Annotated[
    str | None,
    Option(
        metavar="NAME", help="small-cnn, thesis-resnet18, provable-cnn or a timm model. Default: what suits the method."
    ),
]
Pretrained = Annotated[bool, Option(help="Start from downloaded ImageNet weights, if the architecture has any.")]
Epochs = Annotated[int | None, Option(metavar="N", help="Default: 10, or more for a small data set or a bound.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Images in a batch.")]
LearningRate = Annotated[
    float | None, Option(metavar="RATE", help="Default: 0.0003 if pretrained, else 0.001; for a bound, 0.005.")
]
Augment = Annotated[str | None, Option(metavar="none|shifts|turns", help="Default: turns for colour, shifts for grey.")]
BoundWeight = Annotated[
    float | None, Option(metavar="0..1", help="The bound's share of the loss, in the methods that train on one.")
]
Temper = Annotated[
    float | None, Option(metavar="0..1", help="With a bound: how much less hopeless images count. Default: 0.")
]
Rivals = Annotated[int | None, Option(metavar="N", help="With arub: linearise only the N nearest rival classes.")]
Normalise = Annotated[
    str | None,
    Option(
        "--normalise", "--normalize", metavar="HOW", help="What the model expects: none, imagenet, 0-255 or MEAN/STD."
    ),
]
Classes = Annotated[str | None, Option(metavar="C,C", help="In the order of the model's outputs.")]
Resplit = Annotated[bool, Option("--resplit", help="Ignore the split that the data declares, and draw a new one.")]


def _data(metavar: str, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text)


# The options of `load_dataset`, which every command that reads data shares.
DATA: dict[str, Any] = {
    "size": Annotated[int | None, _data("PX", "Resize to this square. Default: a .npz file's own, else 224.")],
    "positive": Annotated[str | None, _data("CLASS", "The class that is the disease.")],
    "dataset": Annotated[str | None, _data("NAME", "DATA is retinopathy, isic2019 or chexpert, as downloaded.")],
    "images": Annotated[Path | None, _data("DIR", "A label table's images. Default: the table's folder.")],
    "image_column": Annotated[str | None, _data("NAME", "The table's column of file names.")],
    "label_column": Annotated[str | None, _data("NAME", "Its column of classes, or one-hot columns as A,B,C.")],
    "group_column": Annotated[str | None, _data("NAME", "Its column of patients or lesions.")],
    "sheet": Annotated[str | None, _data("NAME", "The sheet of an Excel workbook.")],
    "where": Annotated[list[str] | None, _data("TEST", "Keep rows by COLUMN=A,B or COLUMN!=A or COLUMN~PART.")],
    "map": Annotated[list[str] | None, _data("A,B=CLASS", "Make these labels one class. May be repeated.")],
    "uncertain": Annotated[str | None, _data("drop|CLASS", "What becomes of blank, -1 and N/A labels.")],
    "window": Annotated[str | None, _data("CENTRE,WIDTH", "The range of DICOM or 16-bit values to see, as in 40,400.")],
    "skip_bad": Annotated[bool, Option("--skip-bad", help="Go on without the files and rows that cannot be used.")],
}

Seed = Annotated[int, Option(metavar="N", min=0, max=2**32, help="Seeds every random choice.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")]
Fast = Annotated[bool, Option(help="--no-fast runs plain float32 PyTorch, for debugging.")]
