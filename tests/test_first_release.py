"""Programs written against the first release still run, and compute what they computed then.

`fixtures/first_release` has the Python examples of that release's manual, the files that they
saved, and the arrays that they left in their variables, all made with commit 80defef.
"""

import ast
import json
import re
import shutil
import sys

import numpy as np
import pytest

from tests.support import FIXTURES, run
from tests.test_public_names import LISTING

RELEASE = FIXTURES / "first_release"
PROGRAMS = sorted(path.stem for path in RELEASE.glob("programs/*.txt"))
# Follows a program, and records the type and some evenly spaced values of each array.
RECORD_ARRAYS = """
import json, pathlib, jax, numpy
pathlib.Path("arrays.json").write_text(json.dumps({
    name: [f"{a.dtype}{list(a.shape)}", numpy.array(a, float).ravel()[:: a.size // 8 + 1].tolist()]
    for name, a in globals().items() if isinstance(a, jax.Array | numpy.ndarray)
    and not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)
}))
"""
# These come from a classifier that the program trains, which now gets a later featuriser.
RETRAINED = {"text": {"ids", "mask", "logits"}, "onnx": {"ids", "mask", "logits"}}


def arrays_of(program, folder):
    shutil.copytree(RELEASE / "saved", folder / "saved")
    source = (RELEASE / "programs" / f"{program}.txt").read_text(encoding="utf-8")
    (folder / "program.py").write_text(source + RECORD_ARRAYS, encoding="utf-8")
    done = run([sys.executable, "-W", "error", "program.py"], folder)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "arrays.json").read_text())


@pytest.mark.once
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gives_the_arrays_that_it_gave(program, tmp_path):
    found = arrays_of(program, tmp_path)
    expected = json.loads((RELEASE / "arrays.json").read_text())[program]
    assert found.keys() == expected.keys()
    for name in expected.keys() - RETRAINED.get(program, set()):
        kind, values = expected[name]
        assert found[name][0] == kind, name
        tolerance = 2e-2 if kind.startswith("bfloat16") else 1e-4
        np.testing.assert_allclose(found[name][1], values, tolerance, tolerance, err_msg=name)


def entries(listing):
    """Each function, method, attribute and flag of a listing, with what the line says about it."""
    found, owner = {}, ""
    for line in listing.read_text(encoding="utf-8").splitlines()[1:]:
        text = line.strip()
        name, details = re.match(r"(\$.*|\S+?(?=[ (]|$))(.*)", text).groups()
        if text == line:
            owner, found[name, ""] = name, details
        elif name == "attributes:":
            found |= {(owner, attribute): "" for attribute in details.strip().split(", ")}
        else:
            found[owner, name] = details
    return found


def parameters(signature):
    """The positional parameters in order and the keyword-only ones, each with its default."""
    given = ast.parse(f"def f{signature.replace('<factory>', '...')}: pass").body[0].args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    return (
        [(a.arg, d and ast.unparse(d)) for a, d in zip(*pair, strict=True)]
        for pair in ((given.args, defaults), (given.kwonlyargs, given.kw_defaults))
    )


def still_serves(old, new):
    """Whether every call or command line that fitted `old` means the same under `new`."""
    if not old.startswith("("):
        words, current = (set(re.findall(r"[\w.]+", details)) for details in (old, new))
        return words - {"none", "required"} <= current or "those of its children" in new
    (old_positional, old_keywords), (positional, keywords) = parameters(old), parameters(new)
    released, current = {*old_positional, *old_keywords}, {*positional, *keywords}
    if "**" in new:  # it takes any keyword
        current |= {*old_keywords}
    keeps_order = positional[: len(old_positional)] == old_positional
    return keeps_order and released <= current and all(d for _, d in current - released)


@pytest.mark.parametrize(
    "new", ["(b, a, *, c=1)", "(a, b, *, c=2)", "(a, b)", "(a, b, *, c=1, d)", "(a, *, b, c=1)"]
)
def test_a_broken_signature_is_noticed(new):
    assert still_serves("(a, b, *, c=1)", "(a, b, c=1, *, d=None)")
    assert not still_serves("(a, b, *, c=1)", new)


def test_its_names_arguments_and_flags_are_all_still_there():
    old, new = entries(RELEASE / "public_names.txt"), entries(LISTING)
    assert old.keys() - new.keys() == set()
    # Row-sparse updates by default changed what most optimisers compute, which was a wrong result.
    old["jaxnets.fit", ""] = old["jaxnets.fit", ""].replace("sparse=True", "sparse=None")
    assert {key: (old[key], new[key]) for key in old if not still_serves(old[key], new[key])} == {}
