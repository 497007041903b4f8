import inspect
import re
import subprocess
import sys

import pytest
import typer

import medrobust as mr
from medrobust.cli import app, main
from medrobust.studies.plan import THESIS_METHODS

COMMANDS = typer.main.get_command(app).commands


def option(command, name):
    return next(parameter for parameter in COMMANDS[command].params if parameter.name == name)


def names_listed(text):
    """The words of lists that are written as `a, b or c.`"""
    lists = re.findall(r"[\w-]+(?:, [\w-]+)* or [\w-]+(?=\.)", text)
    return sorted(name for found in lists for name in re.split(", | or ", found))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_stands_under_a_heading_in_80_columns(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.M))
    shown = {heading: re.findall(r"^  (--[\w-]+)", rows, re.M) for heading, rows in sections.items()}
    declared = [parameter.opts[0] for parameter in COMMANDS[command].params if parameter.param_type_name == "option"]
    assert [name for names in shown.values() for name in names] == [*declared, "--help"]
    assert shown["Help"] == ["--help"]
    assert max(map(len, shown.values())) <= 12
    assert max(map(len, text.splitlines())) <= 80


def test_help_imports_no_heavy_library():
    calls = [f"app({[*command, '--help']}, standalone_mode=False)" for command in [(), *zip(COMMANDS)]]
    code = "; ".join(["from medrobust.cli import app", *calls])
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.count("Usage:") == 1 + len(COMMANDS)
    assert not any(f" {name}\n" in done.stderr for name in ("torch", "numpy", "pandas"))


@pytest.mark.parametrize("command", ["audit", "study"])
def test_help_lists_the_registered_attacks(command):
    built_in = [name for name, attack in mr.attacks.ATTACKS.items() if attack.__module__.startswith("medrobust.")]
    assert names_listed(option(command, "attacks").help) == sorted(built_in)


def test_help_lists_the_registered_methods():
    assert names_listed(option("train", "method").help) == sorted(mr.objectives.OBJECTIVES)


@pytest.mark.parametrize("command", ["audit", "study", "train", "verify"])
def test_defaults_are_those_of_the_api(command):
    written_otherwise = {"methods": ",".join(THESIS_METHODS), "device": "auto", "pretrained": True, "eps": "", "by": ""}
    for name, parameter in inspect.signature(getattr(mr, command)).parameters.items():
        for twin in COMMANDS[command].params:
            if twin.name == name and not twin.required and twin.default is not None:
                assert twin.default == written_otherwise.get(name, parameter.default), name
