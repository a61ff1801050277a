"""Lists what programs may rely on, and checks it against what has been released.

    .venv/bin/python scripts/public_surface.py            prints what this tree breaks
    .venv/bin/python scripts/public_surface.py --record   at a release, adds what is new

The baseline has one fact on each line, in public names only. A `def` line still holds if every
call that fitted it means the same today. Any other line must be there word for word.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import importlib
import inspect
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
from api_reference import MODULES, attributes, is_made_by_users, parameters

import ibpy.cli
import ibpy.verbs

BASELINE = Path(__file__).parents[1] / "tests" / "released_surface.txt"

# The manual promises these, but they are set in __init__, so their classes do not show them.
INSTANCE_ATTRIBUTES = {"Engine": ("send_cq", "recv_cq"), "Queue": ("budget",)}
PROTOCOLS = "aenter aexit aiter bytes contains enter exit getitem int iter len setitem sub"
_DEF = re.compile(r"((?:async )?def [\w.]+)(\(.*\))")


def function(name: str, thing: Any) -> str:
    prefix = "async " if inspect.iscoroutinefunction(thing) else ""
    return f"{prefix}def {name}{parameters(thing)}"


def members(name: str, cls: type) -> Iterator[str]:
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ibpy")]
    defined = {member for base in ours for member in (*vars(base), *attributes(base))}
    for member in defined:
        if not member.startswith("_"):
            value = getattr(cls, member, None)
            if inspect.isroutine(value):
                yield function(f"{name}.{member}", value)
            else:
                yield f"{name}.{member}"
    yield from (f"{name}.__{each}__" for each in PROTOCOLS.split() if f"__{each}__" in defined)
    for member in INSTANCE_ATTRIBUTES.get(cls.__name__, ()):
        if re.search(rf"self\.{member}\b.* = ", inspect.getsource(cls)):
            yield f"{name}.{member}"


def names() -> Iterator[str]:
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    classes = {thing for thing in public.values() if inspect.isclass(thing)}
    yield from (f"ibpy.verbs.{name}" for name in ibpy.verbs.__all__)
    for name, thing in public.items():
        if inspect.isroutine(thing):
            yield function(name, thing)
        elif not inspect.isclass(thing):
            yield f"{name} = {thing}" if isinstance(thing, int) else name
        elif issubclass(thing, enum.Enum):
            yield from (f"{name}.{key} = {each.value!r}" for key, each in thing.__members__.items())
        else:
            yield name
            for base in thing.__mro__[1:]:
                if base in classes or (base.__module__ == "builtins" and base is not object):
                    yield f"{name} derives from {base.__name__}"
            if is_made_by_users(thing) or dataclasses.is_dataclass(thing) or tuple in thing.__mro__:
                yield function(name, thing)
            yield from members(name, thing)


def flags(path: str, command: click.Command) -> Iterator[str]:
    yield f"$ {path}"
    context = click.Context(command)
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for parameter in command.params:
        info = parameter.to_info_dict()
        if parameter in arguments:
            spellings = [f"ARGUMENT{arguments.index(parameter) + 1}"]
        else:
            spellings = [] if info["hidden"] else parameter.opts + parameter.secondary_opts
        for spelling in spellings:
            flag = f"$ {path} {spelling}"
            yield f"{flag} {'is a switch' if info.get('is_flag') else 'takes a value'}"
            if not parameter.required:
                yield f"{flag} may be left out"
            if parameter.multiple or parameter.nargs < 0:
                yield f"{flag} may be repeated"
            if isinstance(info["default"], str | int | float) and not info.get("is_flag"):
                yield f"{flag} defaults to {info['default']}"
            yield from (f"{flag} may be {choice}" for choice in info["type"].get("choices", ()))
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            if (child := command.get_command(context, name)) and not child.hidden:
                yield from flags(f"{path} {name}", child)


def plugin() -> Iterator[str]:
    """Reads what pytest prints, so that the plugin's modules may be arranged in any way."""

    def listing(option: str) -> str:
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-m", "pytest", "--color=no", option]
            return subprocess.check_output(command, cwd=empty, text=True)

    for flag, value in re.findall(r"^  (--rdma-[\w-]+)(=?)", listing("--help"), re.MULTILINE):
        yield f"$ pytest {flag} {'takes a value' if value else 'is a switch'}"
    for section in listing("--fixtures").split("fixtures defined from "):
        if section.startswith("ibpy"):
            for name, scope in re.findall(r"^(\w+)(?: \[(\w+) scope])? -- ", section, re.MULTILINE):
                yield f"fixture {name} has {scope or 'function'} scope"
    for mark, text in re.findall(r"^@(pytest.mark.rdma.*?): (.*)", listing("--markers"), re.M):
        yield from (f"{mark} takes {need}" for need in re.findall('".*?"', text))


def surface() -> set[str]:
    return {*names(), *flags("ibpy", ibpy.cli._ibpy), *plugin()}


class Signature(NamedTuple):
    positions: list[str]
    keywords: set[str]
    defaults: dict[str, str]
    variadic: tuple[bool, bool]

    @classmethod
    def parse(cls, text: str) -> Signature:
        (definition,) = ast.parse(f"def f{text}: ...").body
        assert isinstance(definition, ast.FunctionDef)
        args = definition.args
        positions = [each.arg for each in args.posonlyargs + args.args]
        defaults = [
            *zip(reversed(positions), reversed(args.defaults), strict=False),
            *zip((each.arg for each in args.kwonlyargs), args.kw_defaults, strict=True),
        ]
        return cls(
            positions,
            {each.arg for each in args.args + args.kwonlyargs},
            {name: ast.unparse(value) for name, value in defaults if value},
            (bool(args.vararg), bool(args.kwarg)),
        )

    @property
    def required(self) -> set[str]:
        return {*self.positions, *self.keywords} - self.defaults.keys()

    def serves(self, old: Signature) -> bool:
        """Whether every call that fitted `old` means the same to this."""
        kept = self.positions if old.variadic[0] else self.positions[: len(old.positions)]
        return (
            kept == old.positions
            and self.keywords >= old.keywords
            and self.defaults.items() >= old.defaults.items()
            and self.required <= old.required
            and all(now >= then for now, then in zip(self.variadic, old.variadic, strict=True))
        )


def _corrected(fact: str) -> str:
    """A default of 0 could not be told from a caller's 0, and so overrode the site's setting."""
    is_connect = "def ibpy.cm.connect" in fact
    return fact.replace("traffic_class=0", "traffic_class=None") if is_connect else fact


def broken(released: Iterable[str], today: set[str]) -> Iterator[str]:
    signatures = {match[1]: match[2] for match in map(_DEF.fullmatch, today) if match}
    for fact in map(_corrected, released):
        if fact in today:
            continue
        match = _DEF.fullmatch(fact)
        if not match or match[1] not in signatures:
            yield f"no longer holds: {fact}"
        elif not Signature.parse(signatures[match[1]]).serves(Signature.parse(match[2])):
            yield f"no longer holds: {fact}\n  it now takes {signatures[match[1]]}"


def main() -> None:
    today = surface()
    if faults := list(broken(BASELINE.read_text().splitlines(), today)):
        sys.exit("\n".join(faults))
    if sys.argv[1:] == ["--record"]:
        ordered = sorted(today, key=lambda fact: re.sub("^(async )?def ", "", fact))
        BASELINE.write_text("".join(f"{fact}\n" for fact in ordered))


if __name__ == "__main__":
    main()
