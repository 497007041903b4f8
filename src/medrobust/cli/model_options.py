"""The options that say how to read someone else's checkpoint."""

from typing import Annotated

from typer import Option

Weights = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Which of a checkpoint's sets of weights, such as state_dict_ema. One, or one a file."),
]
TransformInput = Annotated[
    bool | None,
    Option("--transform-input/--no-transform-input", help="That setting of a GoogLeNet or an Inception v3."),
]
