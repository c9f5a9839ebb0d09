"""`jaxnets export` for the models of texts: as C, as JavaScript, or as ONNX with a tokenizer."""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from jaxnets import _runs
from jaxnets._errors import InputError, printable
from jaxnets._pretrained import hub
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import BUILT_IN, Layer
from jaxnets.layers._composite import Composite
from jaxnets.layers._run import Run
from jaxnets.text import Encoder, Regressor, _saving
from jaxnets.text._batching.buckets import takes_types
from jaxnets.text._regressor import load_either
from jaxnets.text._standalone import export_c, export_js
from jaxnets.text._tokenizers.subwords import Subwords

_HUB_NAME = re.compile(r"(?!runs/)([A-Za-z0-9][\w.-]*)/(?!.*\.(safetensors|txt|nc)$)[\w.-]+")


class Graph(NamedTuple):
    """A model, and what goes with it into and beside an ONNX file."""

    model: Checkpoint
    metadata: dict[str, Any]
    tokenizer: Any  # a `tokenizers.Tokenizer`, or None if the model reads anything else
    has_types: bool = False


def reads_texts(source: str) -> bool:
    """Whether `source` is a run on texts, or a Hugging Face model's folder or name."""
    if (path := Path(source)).exists():
        is_pretrained = (path / "config.json").is_file()
        return path.is_dir() and (is_pretrained or not _runs.has_other_model(path))
    name = _HUB_NAME.fullmatch(source)  # a mistyped folder is never looked up on the hub
    return source.startswith(hub.ON_THE_HUB) or bool(name and not Path(name[1]).exists())


def export_source(options: argparse.Namespace) -> None:
    if not Path(options.run).is_dir():
        raise InputError(f"--c and --js need the run folder of a bag model, got {options.run}")
    model = load_either(options.run)
    target = Path(options.js if options.c is None else options.c).expanduser()
    function = (export_js if options.c is None else export_c)(target, model, options.int8)
    print(printable(f"Wrote {target} ({target.stat().st_size:,} bytes). In your program:"))
    if options.c:
        print(f"  {function};")
    else:
        print(
            printable(f"  import {{ classes, {function} }} from {json.dumps(f'./{target.name}')};")
        )


@dataclasses.dataclass(frozen=True)
class _Embeddings(Composite):
    """What an `Encoder` does around its model: it may skip its prompt, and shorten the vectors."""

    encoder: Layer
    width: int
    skipped: int

    def forward(self, run: Run, x: Any, mask: Any) -> Any:
        keywords = {"prompt_length": self.skipped} if self.skipped else {}
        return run("encoder", x, mask, **keywords)[..., : self.width]


BUILT_IN.add(_Embeddings)


def _of_encoder(encoder: Encoder) -> Graph:
    """A default prompt goes into the tokenizer."""
    from tokenizers import normalizers

    prompt, tokenizer = encoder._prompt(None, None), encoder._tokenizer.tokenizer
    skipped = (
        encoder._tokenizer.prompt_length(prompt) if prompt and not encoder._pools_prompt else 0
    )
    if prompt:
        steps = filter(None, [normalizers.Prepend(prompt), tokenizer.normalizer])
        tokenizer.normalizer = normalizers.Sequence(list(steps))
    model, params, state = encoder._checkpoint()
    whole = _Embeddings(model, encoder.width, skipped)
    arrays = {"encoder": params}, {"encoder": state} if state else {}
    return Graph(Checkpoint(whole, *arrays), {}, tokenizer)


def text_graph(source: str, for_pairs: bool) -> Graph:
    path = Path(source)
    if not path.exists() or (path / "config.json").is_file():
        from jaxnets._pretrained.load import text_config_of

        name: Any = (
            path if path.exists() else hub.at_revision(source.removeprefix(hub.ON_THE_HUB), None)
        )
        has_modules = hub.fetch_optional(name, "1_Pooling/config.json", rare=True)
        if text_config_of(name, "export").head != "sequence" or has_modules:
            return _of_encoder(Encoder.load(name))
        source = source if path.exists() else hub.ON_THE_HUB + str(name)
    run = load_either(source)
    if for_pairs and run._pairs is False:
        raise InputError("this model reads single texts; leave out --pairs")
    classes = None if isinstance(run, Regressor) else run._names
    metadata = {"classes": classes, "multi_label": _saving.decision_rule(run)}
    tokenizer = run._tokenizer.tokenizer if isinstance(run._tokenizer, Subwords) else None
    reads_pairs = for_pairs or run._pairs or (run._pairs is None and not classes)
    return Graph(
        run._checkpoint(), metadata, tokenizer, bool(reads_pairs) and takes_types(run.model)
    )
