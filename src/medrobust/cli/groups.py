"""Options in groups, which commands share and `--help` shows under headings."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature, signature
from typing import Any

from typer import Option
from typer.core import TyperCommand

Command = Callable[..., None]
Declaration = tuple[Any, Callable[..., Any]]
"""An option's type, and its `typer.Option` but for the heading."""
Group = dict[str, Declaration]


def option(kind: Any, metavar: str | None, text: str, default: Any = None, *flags: str, **limits: int) -> Declaration:
    """A `default` of `...` makes the option required."""
    return kind, partial(Option, default, *flags, metavar=metavar, help=text, **limits)


def flag(name: str, text: str) -> Declaration:
    return option(bool, None, text, False, name)


def with_options(groups: dict[str, Group]) -> Callable[[Command], Command]:
    """Declare a command's options, by heading. They reach it as keywords, and its own parameters are its arguments."""

    def declare(command: Command) -> Command:
        parameters = [own for own in signature(command).parameters.values() if own.kind != own.VAR_KEYWORD]
        parameters += [
            Parameter(name, Parameter.KEYWORD_ONLY, default=make(rich_help_panel=heading), annotation=kind)
            for heading, group in groups.items()
            for name, (kind, make) in group.items()
        ]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return declare


class GroupedHelp(TyperCommand):
    """Typer shows headings only with Rich, whose boxes leave too little of 80 columns for the text."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[Any]] = defaultdict(list)
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                sections["Arguments"].append((parameter.metavar, getattr(parameter, "help", "")))
            else:
                sections[getattr(parameter, "rich_help_panel", None) or "Help"].append(parameter.get_help_record(ctx))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl([(f"{name:22}", text) for name, text in rows], col_max=22)
