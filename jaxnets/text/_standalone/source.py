"""Fills the templates. A user's labels enter them only as escaped strings."""

import base64
import importlib.resources
import json
import re
import string
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._errors import InputError
from jaxnets._io.writing import write_export
from jaxnets.text._saving import decision_rule
from jaxnets.text._standalone.tables import lay_out
from jaxnets.text._tasks import OneLabel, Score
from jaxnets.text._text_model import TextModel
from jaxnets.text._tokenizers import ngrams, pairs
from jaxnets.text._tokenizers.features import Buckets, Features
from jaxnets_kernels import quantize_rows

SIGNATURE = "/* Written by jaxnets."
_PAGE = 2048  # bytes in one of C's strings, which a compiler may limit to 4,095
_IN_C = [chr(c) if 32 <= c < 127 and chr(c) not in '"?\\' else f"\\{c:03o}" for c in range(256)]


def _tables(model: TextModel, int8: bool) -> tuple[bytes, dict[str, Any]]:
    """Returns the model's bytes, and the constants of a template."""
    if isinstance(model._tokenizer, Buckets):
        raise InputError("this run has the first featuriser, which is not exported; train it again")
    if not isinstance(model._tokenizer, Features) or not (bag := model._bag()):
        raise InputError("--c and --js are for the model bag; export the others with --onnx")
    own, featurizer = model._checkpoint().params["0"], model._tokenizer.featurizer
    table, scales = bag.table, np.ones(len(bag.table))
    if int8 or "int8_table" in own:
        table, scales = (
            (own["int8_table"], own["scale"]) if "scale" in own else quantize_rows(table)
        )
    arrays = bag.idf, np.asarray(table), np.asarray(scales, np.float32), bag.bias
    data, numbers = lay_out(featurizer.version, model._tokenizer.ids, *arrays)
    return data, numbers | {
        "VERSION": featurizer.version,
        "READS_LETTERS": int(featurizer.letters),
        "READS_PAIRS": int(model._tokenizer.of_pairs),
        "IS_SCORE": int(isinstance(model._task, Score)),
        "IS_EXCLUSIVE": int(isinstance(model._task, OneLabel)),
        "UNKNOWN_WEIGHT": float(bag.unknown_weight * (featurizer.unknown >= 0)),
        "LEAST_FAMILIARITY": float(bag.least_familiarity),
        "KIND_BITS": featurizer.kinds(ngrams.NO_ID).bit_length(),
        "COMPARED_KINDS": sum(1 << kind for kind in pairs.COMPARED),
        "OVERLAP": pairs.OVERLAP,
        "OVERLAP_STEPS": pairs.STEPS,
        **{name: vars(ngrams)[name] for name in ngrams.EXPORTED},
    }


def _write(path: Path, template: str, **values: str) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file to write")
    text = (importlib.resources.files(__package__) / template).read_text("ascii")
    filled = string.Template(text).substitute(values)
    write_export(path, filled.encode("ascii"), SIGNATURE.encode())


def _c_name(path: Path) -> str:
    """Returns what the file's public names begin with."""
    name = re.sub(r"\W+", "_", path.stem, flags=re.ASCII).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def _c_string(data: bytes) -> str:
    return f'"{data.decode("latin-1").translate(_IN_C)}"'


def export_c(path: Path, model: TextModel, int8: bool = False) -> str:
    """Writes the file, and returns the declaration of its function."""
    data, constants = _tables(model, int8)
    name, answers = _c_name(path), "score" if constants["IS_SCORE"] else "probabilities"
    texts = [("utf8", "bytes")]
    if constants["READS_PAIRS"]:
        texts = [(half, f"{half}_bytes") for half in ("first", "second")]
    inputs = ", ".join(f"const char *{text}, size_t {size}" for text, size in texts)
    declaration = f"int {name}_predict({inputs}, float *{answers})"
    constants |= {"PAGE": _PAGE, "PAGE_COUNT": -(-len(data) // _PAGE)}
    defined = [
        f"#define {key} {value!r}{'u' * (type(value) is int)}" for key, value in constants.items()
    ]
    rule = decision_rule(model) or {}
    _write(
        path,
        "bag.c",
        name=name,
        declaration=declaration,
        answers=answers,
        constants="\n".join(defined),
        in_words=_c_string(bytes(bytes([c]).lower()[0] * chr(c).isalnum() for c in range(128))),
        classes=",\n".join(_c_string(own.encode(errors="replace")) for own in model._names),
        rule="".join(f"const double {name}_{key} = {float(own)};\n" for key, own in rule.items()),
        pages=",\n".join(_c_string(data[i : i + _PAGE]) for i in range(0, len(data), _PAGE)),
    )
    return declaration


def export_js(path: Path, model: TextModel, int8: bool = False) -> str:
    """Writes the module, and returns the name of its function."""
    data, constants = _tables(model, int8)
    function = "score" if constants["IS_SCORE"] else "probabilities"
    rule = decision_rule(model)
    _write(
        path,
        "bag.mjs",
        function=function,
        texts="first, second" if constants["READS_PAIRS"] else "text",
        constants="\n".join(
            f"const {key} = {value!r}{'n' * (value >= 2**32)};" for key, value in constants.items()
        ),
        # A page's script would end at "</script>".
        classes=json.dumps(model._names).replace("<", "\\u003c"),
        rule=f"export const multiLabel = {json.dumps(rule)};\n" if rule else "",
        data=base64.b64encode(data).decode(),
    )
    return function
