"""Writes docs/api.md from the public names and their docstrings. A test keeps the two in step.

.venv/bin/python scripts/api_reference.py
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from ibpy.completion import Layout, Sender, Strategy

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = (
    "ibpy",
    "ibpy.verbs.pyverbs",
    "ibpy.cm",
    "ibpy.transfer",
    "ibpy.sa",
    "ibpy.mad",
    "ibpy.ipoib",
    "ibpy.completion",
    "ibpy.lab",
    "ibpy.lab.soft",
    "ibpy.lab.faults",
    "ibpy.testing",
)
INTRODUCTION = """\
# API reference

Every public name, from its docstring; `scripts/api_reference.py` writes this page. A program
written against these names keeps working in later releases. A record takes its fields as
keywords. Any other class that is shown without parentheses is made by another call, not by you.
"""


def parameters(function: Any) -> str:
    """The signature without types, which the package's own annotations give better."""
    shown = [
        parameter.replace(annotation=parameter.empty, default=_Shown(parameter.default))
        if parameter.default is not parameter.empty
        else parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(shown))


class _Shown:
    """A default whose text is the same in every run and on every Python."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        if isinstance(self.value, enum.Enum):
            return f"{type(self.value).__name__}.{self.value.name}"
        if isinstance(self.value, int) and self.value > 0xFFFF and self.value % 1000:
            return hex(self.value)
        text = repr(self.value)
        return "..." if text.startswith("<") else text


def prose(docstring: str | None) -> str:
    text = inspect.cleandoc(docstring or "")
    return re.sub(r"\n    ([\w*]+(?:, \w+)*):", r"\n- `\1`:", text).replace("\n        ", "\n  ")


def item(heading: str, docstring: str | None) -> str:
    text = prose(docstring)
    return f"- `{heading}`" + (":" + textwrap.indent(text, "  ")[1:] if text else "")


def attributes(cls: type) -> dict[str, str | None]:
    """Annotated attributes, each with the string that follows it in the source."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except (OSError, TypeError, ValueError):  # a class from C
        return {}
    assert isinstance(definition, ast.ClassDef)
    return {
        statement.target.id: ast.literal_eval(after.value) if isinstance(after, ast.Expr) else None
        for statement, after in pairwise([*definition.body, None])
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
    }


def members(cls: type) -> Iterator[str]:
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ibpy")]
    fields = {name: doc for base in reversed(ours) for name, doc in attributes(base).items()}
    for name, doc in fields.items():
        if not name.startswith("_"):
            yield item(name, doc)
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        if name.startswith("_") or name in fields:
            continue
        member = getattr(cls, name)
        if inspect.isroutine(member):
            prefix = "await " if inspect.iscoroutinefunction(member) else ""
            yield item(f"{prefix}{name}{parameters(member)}", inspect.getdoc(member))
        else:
            yield item(name, member.__doc__ if inspect.isdatadescriptor(member) else None)


def is_made_by_users(cls: type) -> bool:
    if dataclasses.is_dataclass(cls):
        return False  # its fields are listed anyway
    return issubclass(cls, Layout | Strategy | Sender) or cls.__name__ in (
        "Gid", "Completions", "SAClient", "Interface", "Namespace", "Engine", "Faults", "Reject",
        "MemoryNetwork",
    )  # fmt: skip


def entry(name: str, thing: Any) -> Iterator[str]:
    if inspect.isroutine(thing):
        prefix = "await " if inspect.iscoroutinefunction(thing) else ""
        yield from (f"### `{prefix}{name}{parameters(thing)}`", prose(thing.__doc__))
    elif not inspect.isclass(thing):
        yield f"### `{name}`"
    elif issubclass(thing, enum.Enum):
        yield from (f"### `{name}`", prose(thing.__doc__))
        yield ", ".join(f"`{member}`" for member in thing.__members__)
    else:
        yield f"### `{name}{parameters(thing) if is_made_by_users(thing) else ''}`"
        yield prose(thing.__doc__)
        if issubclass(thing, BaseException):
            yield "Derives from " + " and ".join(f"`{b.__name__}`" for b in thing.__bases__) + "."
        yield "\n".join(members(thing))


def render() -> str:
    blocks = [INTRODUCTION.rstrip()]
    for module in map(importlib.import_module, MODULES):
        blocks.append(f"## {module.__name__}")
        for name in module.__all__:
            blocks += entry(name, getattr(module, name))
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
