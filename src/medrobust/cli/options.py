"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Command = Callable[..., None]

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

Iterations = Annotated[
    int | None, Option(metavar="N", help="In place of --budget: steps of search, so that every run proves the same.")
]
Replace = Annotated[bool, Option("--replace", help="Move the results of other settings in --out to earlier/ in it.")]
Preset = Annotated[str, Option(metavar="default|thesis", help="The training recipe.")]
Normalise = Annotated[
    str | None,
    Option(
        "--normalise", "--normalize", metavar="HOW", help="What the model expects: none, imagenet, 0-255 or MEAN/STD."
    ),
]
Classes = Annotated[str | None, Option(metavar="C,C", help="In the order of the model's outputs.")]
Seed = Annotated[int, Option(metavar="N", min=0, max=2**32, help="Seeds every random choice.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")]
Fast = Annotated[bool, Option(help="--no-fast runs plain float32 PyTorch, for debugging.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Images in a batch.")]


Group = dict[str, tuple[Any, Any]]
"""Each option's annotation and default, by name."""


def _optional(kind: Any, metavar: str, text: str) -> tuple[Any, None]:
    return Annotated[kind | None, Option(metavar=metavar, help=text)], None


def _flag(name: str, text: str) -> tuple[Any, bool]:
    return Annotated[bool, Option(name, help=text)], False


TRAINING: Group = {
    "preset": (Preset, "default"),
    "arch": _optional(str, "NAME", "One of medrobust's, such as small-cnn, or timm's. Default: what suits the method."),
    "pretrained": (Annotated[bool, Option(help="Start from ImageNet weights, if the architecture has any.")], True),
    "epochs": _optional(int, "N", "Default: 10, or more for a small data set or a bound."),
    "batch_size": (BatchSize, None),
    "learning_rate": _optional(float, "RATE", "Default: what suits the method and the network."),
    "augment": _optional(str, "HOW", "none, shifts, turns, zooms or turns+zooms. Default: what suits the data."),
    "bound_weight": _optional(float, "0..1", "The bound's share of the loss, in the methods that train on one."),
    "temper": _optional(float, "0..1", "How much less hopeless images count. Default: 0.5 in steady, 0 with a bound."),
    "rivals": _optional(int, "N", "With arub: linearise only the N nearest rival classes."),
    "resplit": _flag("--resplit", "Ignore the split that the data declares, and draw a new one."),
    "seed": (Seed, 0),
    "device": (Device, "auto"),
    "fast": (Fast, True),
}
# Those of `load_dataset`.
DATA: Group = {
    "size": _optional(int, "PX", "Resize to this square. Default: a .npz file's own, else 224."),
    "positive": _optional(str, "CLASS", "The class that is the disease."),
    "dataset": _optional(str, "NAME", "DATA is retinopathy, isic2019 or chexpert, as downloaded."),
    "images": _optional(Path, "DIR", "A label table's images. Default: the table's folder."),
    "image_column": _optional(str, "NAME", "The table's column of file names."),
    "label_column": _optional(str, "NAME", "Its column of classes, or one-hot columns as A,B,C."),
    "group_column": _optional(str, "NAME", "Its columns of patients or lesions, as A,B, or none."),
    "split_column": _optional(str, "NAME", "Its column of train, val and test, or none."),
    "split_map": _optional(list[str], "A,B=SPLIT", "Read these values of that column as train, val or test."),
    "sheet": _optional(str, "NAME", "The sheet of an Excel workbook."),
    "where": _optional(list[str], "TEST", "Keep rows by COLUMN=A,B or COLUMN!=A or COLUMN~PART."),
    "map": _optional(list[str], "A,B=CLASS", "Make these labels one class. May be repeated."),
    "uncertain": _optional(str, "drop|CLASS", "What becomes of blank, -1 and N/A labels."),
    "window": _optional(str, "CENTRE,WIDTH", "The range of DICOM or 16-bit values to see, as in 40,400."),
    "skip_bad": _flag("--skip-bad", "Go on without the files and rows that cannot be used."),
    "unseen": _flag("--unseen", "State that a model with no training record has learned from none of this data."),
}


def with_groups(*groups: Group) -> Callable[[Command], Command]:
    """Shows Typer these options in place of the command's `**shared`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [own for own in signature.parameters.values() if own.kind != own.VAR_KEYWORD] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for group in groups
            for name, (annotation, default) in group.items()
        ]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
