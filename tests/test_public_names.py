"""`public_names.txt` lists the public names, their parameters and the commands' flags.

A change that breaks a caller needs its upgrade step in CHANGELOG.md. To write the list afresh, run
`python -m tests.test_public_names`.
"""

import argparse
import ast
import difflib
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

import jaxnets as jn
from jaxnets.layers._composite import Composite

LISTING = Path(__file__).with_name("public_names.txt")
MODULES = (
    "jaxnets",
    "jaxnets.checkpoint",
    "jaxnets.cli",
    "jaxnets.cli.images",
    "jaxnets.datasets",
    "jaxnets.interop",
    "jaxnets.kernels",
    "jaxnets.predictor",
    "jaxnets.sklearn",
    "jaxnets.text",
    "jaxnets.training",
    "jaxnets.training.distributed",
    "jaxnets.training.schedules",
)
COMMANDS = (
    "jaxnets.cli",
    "experiments.ag_news",
    "experiments.db_pedia",
    "experiments.mnist",
    "experiments.web.__main__",
)
SPECIAL_METHODS = "__call__", "__getitem__", "__iter__", "__len__"


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("jaxnets")


def parameters(function):
    """Names, kinds and defaults. Annotations print differently from one JAX to the next."""
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    if any(p.name.startswith("_") and p.default is p.empty for p in listed):
        return ""  # not for users to call
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in listed]))


def members(cls):
    """The public methods and attributes that our own classes give `cls`; None for data."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        source = ast.parse(textwrap.dedent(inspect.getsource(base)))
        stored = (
            node.attr
            for node in ast.walk(source)
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        )
        found |= dict.fromkeys([*inspect.get_annotations(base), *stored, *vars(base)])
    names = sorted(n for n in found if not n.startswith("_") or n in SPECIAL_METHODS)
    values = {name: getattr(cls, name, None) for name in names}
    return {
        name: value if inspect.isroutine(value) or isinstance(value, property) else None
        for name, value in values.items()
    }


def handed_out(thing):
    """Our classes that `thing` is annotated to return or hold: users see their members too."""
    if inspect.isclass(thing):
        for base in filter(is_ours, thing.__mro__):
            for name, annotation in inspect.get_annotations(base).items():
                yield from () if name.startswith("_") else named_in(annotation, base)
        for member in members(thing).values():
            yield from handed_out(getattr(member, "fget", member))
    elif inspect.isroutine(thing):
        yield from named_in(thing.__annotations__.get("return"), thing)


def named_in(annotation, owner):
    if isinstance(annotation, str):
        annotation = getattr(sys.modules[owner.__module__], annotation, None)
    origin = getattr(annotation, "__origin__", annotation)
    if inspect.isclass(origin) and is_ours(origin):
        yield origin
    for argument in getattr(annotation, "__args__", ()):
        yield from named_in(argument, owner)


def public_things():
    """Each exported name, and then each class that has no name but is handed out."""
    things = {}
    for module in map(importlib.import_module, MODULES):
        things |= {f"{module.__name__}.{n}": getattr(module, n) for n in sorted(module.__all__)}
    queue = list(things.values())
    for thing in queue:
        queue += [cls for cls in dict.fromkeys(handed_out(thing)) if cls not in queue]
    unnamed = sorted(queue[len(things) :], key=lambda cls: cls.__name__)
    return things | {f"returned {cls.__name__}": cls for cls in unnamed}


def class_lines(cls):
    if issubclass(cls, tuple):
        yield f"    unpacks as {', '.join(cls._fields)}"
    own = members(cls)
    if data := [name for name, member in own.items() if not callable(member)]:
        yield f"    attributes: {', '.join(data)}"
    for name, member in own.items():
        if callable(member):
            yield f"    {name}{parameters(member)}"
    if issubclass(cls, Composite):  # `apply` hands on what follows self, run, x and mask
        extra = list(inspect.signature(cls.forward).parameters)[4:]
        extra = ["those of its children" if name == "keywords" else name for name in extra]
        yield f"    **extra: {', '.join(extra) or 'none'}"


def name_lines():
    first = {}
    for name, thing in public_things().items():
        if first.setdefault(id(thing), name) != name:
            yield f"{name} is {first[id(thing)]}"
        elif callable(thing) and not name.startswith("returned ") and thing is not jn.InputError:
            yield name + parameters(thing)
        else:
            yield name
        if inspect.isclass(thing) and first[id(thing)] == name:
            yield from class_lines(thing)


def parser_of(command):
    """The parser that its `main` builds, stopped before it reads an argument."""
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
        ) as parse,
        pytest.raises(SystemExit),
    ):
        inspect.unwrap(importlib.import_module(command).main)([])
    return parse.call_args.args[0]


def flag_lines(parser):
    yield f"$ {parser.prog}"
    positional = [action for action in parser._actions if not action.option_strings]
    options = sorted((a for a in parser._actions if a.option_strings), key=lambda a: a.dest)
    commands = {}
    for action in positional + options:
        if isinstance(action, argparse._SubParsersAction):
            commands = action.choices
        elif not isinstance(action, argparse._HelpAction):
            yield f"    {flag(action)}"
    for name in sorted(commands):
        yield from flag_lines(commands[name])


def flag(action):
    value = "|".join(map(str, action.choices or ())) or action.metavar or action.dest.upper()
    value = value if isinstance(value, str) else " ".join(value)
    many = action.nargs in ("*", "+") or isinstance(action, argparse._AppendAction)
    words = [*action.option_strings, *[value + "..." * many] * (action.nargs != 0)]
    if action.option_strings and action.required:
        words.append("(required)")
    elif action.nargs != 0 and action.default not in (None, []):
        words.append(f"(default: {action.default})")
    return " ".join(words)


def listing():
    flags = (line for command in COMMANDS for line in flag_lines(parser_of(command)))
    return "\n".join(
        ["# Written by `python -m tests.test_public_names`.", *name_lines(), *flags, ""]
    )


@pytest.mark.slow
def test_the_names_and_flags_are_those_listed():
    listed, found = LISTING.read_text("utf-8").splitlines(), listing().splitlines()
    changes = "\n".join(difflib.unified_diff(listed, found, "listed", "found", lineterm=""))
    assert not changes, f"{changes}\n\n{__doc__}"


def has_docstring(thing):
    if not inspect.isclass(thing):
        return bool(inspect.getdoc(thing))  # a method may inherit the protocol's
    # Dataclasses and named tuples make one up from their signature.
    return bool(thing.__doc__) and not re.fullmatch(rf"{thing.__name__}\(.*\)", thing.__doc__)


@pytest.mark.slow
def test_each_has_a_docstring():
    things = public_things() | {name: importlib.import_module(name) for name in MODULES}
    for name, cls in list(things.items()):
        if inspect.isclass(cls):
            own = members(cls).items()
            things |= {f"{name}.{n}": member for n, member in own if member}
    assert [name for name, thing in things.items() if not has_docstring(thing)] == []


def modules_without_underscore(folder, package):
    yield package
    for module in pkgutil.iter_modules([folder]):
        if not module.name.startswith("_"):
            yield from modules_without_underscore(
                f"{folder}/{module.name}", f"{package}.{module.name}"
            )


def test_no_other_module_looks_public():
    found = set(modules_without_underscore(jn.__path__[0], "jaxnets"))
    assert found == {*MODULES, "jaxnets.layers"}  # which holds only private modules


@pytest.mark.parametrize("name", MODULES)
def test_a_public_module_defines_no_stray_name(name):
    module = importlib.import_module(name)
    defined = set()
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
            defined |= {n.id for n in names if isinstance(n.ctx, ast.Store)}
    assert {n for n in defined if not n.startswith("_")} <= set(module.__all__)


# These time or compile private parts: the CUDA kernels' tiles, a recipe's step on its own, and the
# programs of `Encoder` and `Generator` for a model that has no files.
BENCHMARKS_OF_PRIVATE_PARTS = {
    "bench/convolution.py",
    "bench/cuda_compile.py",
    "bench/cuda_memory.py",
    "bench/training.py",
    "gpu_report/large.py",
}


def private_uses(source):
    """The private modules and names of jaxnets that this code imports, or reaches through `jn`."""
    used = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            used += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            used += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            used.append(ast.unparse(node))
    private = r"jaxnets_kernels\b|(jaxnets|jn|cli|kernels)(\.\w+)*\._[a-zA-Z]"
    return {name for name in used if re.match(private, name)}


def test_the_experiments_use_only_public_names():
    planted = "import jaxnets_kernels\nfrom jaxnets import _runs, fit\njn.text._labels, jn.__name__"
    assert private_uses(planted) == {"jaxnets_kernels", "jaxnets._runs", "jn.text._labels"}
    folder = LISTING.parent.parent / "experiments"
    users = (path for path in folder.rglob("*.py") if private_uses(path.read_bytes()))
    assert {path.relative_to(folder).as_posix() for path in users} == BENCHMARKS_OF_PRIVATE_PARTS


if __name__ == "__main__":
    LISTING.write_text(listing(), "utf-8")
