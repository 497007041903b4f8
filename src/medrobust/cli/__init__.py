"""The `medrobust` command. Each subcommand parses and prints, and leaves the work to the API."""

import io
import sys
from typing import Annotated

import typer

from medrobust.cli.audit import audit
from medrobust.cli.check import check
from medrobust.cli.demo import demo
from medrobust.cli.predict import predict
from medrobust.cli.study import study
from medrobust.cli.train import train
from medrobust.cli.verify import verify
from medrobust.errors import InputError
from medrobust.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (demo, check, train, audit, study, predict, verify):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"medrobust {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train medical image classifiers that resist small perturbations, attack them, and prove what can be proved."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows cannot hold an ε
    try:
        app(arguments, prog_name="medrobust")
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
