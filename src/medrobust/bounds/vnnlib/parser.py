"""VNN-LIB 1 properties: a box of inputs X_i, and linear conditions on the outputs Y_j that describe what is unsafe."""

import gzip
import math
import re
import zlib
from collections import defaultdict
from fractions import Fraction
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from medrobust.errors import InputError

MOST_CHARACTERS = 2**27
MOST_CLAUSES = 100_000
_MOST_DEPTH = 100
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][-+]?\d{1,3})?", re.ASCII)
_VARIABLE = re.compile(r"[XY]_(0|[1-9]\d{0,8})", re.ASCII)

Expression = str | list["Expression"]


class Condition(NamedTuple):
    """Σ coefficient·variable + constant ≤ 0, or < 0 if strict. The numbers are exactly those written."""

    terms: tuple[tuple[str, Fraction], ...]
    constant: Fraction
    strict: bool


class Case(NamedTuple):
    """An input in this box is a counterexample if its outputs meet every condition of some clause."""

    lower: tuple[Fraction, ...]
    upper: tuple[Fraction, ...]
    clauses: list[tuple[Condition, ...]]


class Property(NamedTuple):
    inputs: int
    outputs: int
    cases: list[Case]


def read_property(path: Path) -> Property:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MOST_CHARACTERS + 1)
        if len(text) > MOST_CHARACTERS:
            raise ValueError(f"it is longer than {MOST_CHARACTERS:,} characters")
        return parse_property(text)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} is not a usable VNN-LIB property: {reason}.") from error


def parse_property(text: str) -> Property:
    declared: set[str] = set()
    always: list[Condition] = []
    choices: list[list[list[Condition]]] = []
    for line, command in _commands(text):
        try:
            match command:
                case ["declare-const", str(name), "Real"] if _VARIABLE.fullmatch(name):
                    declared.add(name)
                case ["assert", formula]:
                    dnf = _dnf(formula, declared)
                    always.extend(dnf[0]) if len(dnf) == 1 else choices.append(dnf)
                case ["set-logic" | "set-info" | "check-sat" | "get-model" | "exit", *_]:
                    pass
                case _:
                    raise ValueError("expected (declare-const X_i Real), the same for Y_j, or (assert ...)")
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
    inputs, outputs = (sum(name[0] == letter for name in declared) for letter in "XY")
    if not inputs or declared != {f"{v}_{i}" for v, count in (("X", inputs), ("Y", outputs)) for i in range(count)}:
        raise ValueError("it must declare X_0, X_1, ... and Y_0, Y_1, ... with none left out")

    # Conjunctions that share their conditions on the input share a box, which is worked out once.
    grouped: dict[tuple[Condition, ...], list[tuple[Condition, ...]]] = defaultdict(list)
    shared_box, shared_outputs = _by_side(always)
    for conjunction in _all_of(choices):
        box, conditions = _by_side(conjunction)
        grouped[box].append(shared_outputs + conditions)
    cases = [Case(*_box(shared_box + box, inputs), clauses) for box, clauses in grouped.items()]
    return Property(inputs, outputs, [c for c in cases if all(a <= b for a, b in zip(c.lower, c.upper, strict=True))])


def _commands(text: str) -> list[tuple[int, Expression]]:
    stack: list[list[Expression]] = []
    commands: list[tuple[int, Expression]] = []
    opened = 0
    for line, content in enumerate(text.split("\n"), 1):
        for token in re.findall(r"[()]|[^\s()]+", content.partition(";")[0]):
            if token == "(":
                opened = opened if stack else line
                stack.append([])
                if len(stack) > _MOST_DEPTH:
                    raise ValueError(f"line {line}: brackets nest more than {_MOST_DEPTH} deep")
            elif not stack:
                raise ValueError(f"line {line}: {token[:40]!r} is outside any brackets")
            elif token != ")":
                stack[-1].append(token)
            elif len(stack) > 1:
                finished = stack.pop()
                stack[-1].append(finished)
            else:
                commands.append((opened, stack.pop()))
    if stack:
        raise ValueError(f"line {opened}: a bracket is never closed")
    return commands


def _dnf(formula: Expression, declared: set[str]) -> list[list[Condition]]:
    """Disjunctive normal form: the formula holds if all the conditions of some conjunction do."""
    match formula:
        case ["or", *parts] if parts:
            return [conjunction for part in parts for conjunction in _dnf(part, declared)]
        case ["and", *parts] if parts:
            return _all_of([_dnf(part, declared) for part in parts])
        case ["=", left, right]:
            return _dnf(["and", ["<=", left, right], [">=", left, right]], declared)
        case ["<=" | "<" | ">=" | ">" as relation, left, right]:
            terms = _linear(["-", left, right] if "<" in relation else ["-", right, left], declared)
            constant = terms.pop("", Fraction())
            return [[Condition(tuple(sorted((n, c) for n, c in terms.items() if c)), constant, "=" not in relation)]]
    raise ValueError("expected and, or, or a comparison of two terms")


def _all_of(parts: list[list[list[Condition]]]) -> list[list[Condition]]:
    if math.prod(map(len, parts)) > MOST_CLAUSES:
        raise ValueError(f"it expands to more than {MOST_CLAUSES:,} clauses")
    return [list(chain(*choice)) for choice in product(*parts)]


def _linear(term: Expression, declared: set[str]) -> dict[str, Fraction]:
    """Coefficients by variable. The constant has the name ''."""
    match term:
        case str(name) if name in declared:
            return {name: Fraction(1)}
        case str(number) if _NUMBER.fullmatch(number) and math.isfinite(float(number)):
            return {"": Fraction(number)}
        case str(other):
            raise ValueError(f"{other[:40]!r} is neither a declared variable nor a finite number")
        case ["+" | "-" as operator, *parts] if parts:
            total: dict[str, Fraction] = defaultdict(Fraction)
            for index, part in enumerate(parts):
                for name, coefficient in _linear(part, declared).items():
                    total[name] += -coefficient if operator == "-" and (index or len(parts) == 1) else coefficient
            return total
        case ["*", left, right]:
            factor, rest = sorted((_linear(left, declared), _linear(right, declared)), key=lambda t: set(t) != {""})
            if set(factor) == {""}:
                return {name: factor[""] * coefficient for name, coefficient in rest.items()}
    raise ValueError("only linear terms are supported")


def _by_side(conditions: list[Condition]) -> tuple[tuple[Condition, ...], tuple[Condition, ...]]:
    """The conditions on the input, and those on the output."""
    on_input = [(c, any(name[0] == "X" for name, _ in c.terms)) for c in conditions]
    return tuple(c for c, is_on in on_input if is_on), tuple(c for c, is_on in on_input if not is_on)


def _box(conditions: tuple[Condition, ...], inputs: int) -> tuple[tuple[Fraction, ...], tuple[Fraction, ...]]:
    lower: dict[str, Fraction] = {}
    upper: dict[str, Fraction] = {}
    for terms, constant, strict in conditions:
        if len(terms) > 1 or strict:
            involved = " and ".join(name for name, _ in terms)
            raise ValueError(f"the inputs must form a closed box, but see the condition on {involved}")
        ((name, coefficient),) = terms
        ends, tighter = (upper, min) if coefficient > 0 else (lower, max)
        end = -constant / coefficient
        ends[name] = tighter(ends.get(name, end), end)
    names = [f"X_{i}" for i in range(inputs)]
    if unbounded := [name for name in names if name not in lower or name not in upper]:
        raise ValueError(f"{unbounded[0]} needs both a lower and an upper bound")
    return tuple(lower[name] for name in names), tuple(upper[name] for name in names)
