"""Embeds texts with a pretrained encoder. See docs/pretrained.md."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import numpy as np

from jaxnets._devices import check_not_forked, check_precision
from jaxnets._errors import InputError
from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets._lazy import without_collecting
from jaxnets._pretrained import hub
from jaxnets.checkpoint import Checkpoint
from jaxnets.text._holding import Holder, constructor
from jaxnets.text._running import Runner
from jaxnets.text._texts import as_texts
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.subwords import Subwords
from jaxnets.training._progress import Display, show_progress

TEXTS_AT_ONCE = 2048  # bounds the memory that their tokens take
FEWEST_SHOWN = 200  # fewer texts than this get no progress bar
_LONGEST_PROMPT = 100_000  # in characters
_SECONDS_A_REPORT = 0.25


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Encoder(Holder):
    """A pretrained text encoder, which gives the same embeddings as sentence-transformers.

    Get one from `load`. It has these attributes:

    - `model` is the layer that maps token ids and their mask, `(..., time)`, to embeddings.
    - `params` and `state` are the model's parameters and fixed arrays, as nested dicts.
    - `width` is the length of an embedding.
    - `prompts` has the model's own prompts by name, such as `{"query": "query: "}`.
    - `precision` is that of the matrix products, as for `Predictor`.
    """

    width: int
    prompts: Mapping[str, str]
    _tokenizer: Subwords = dataclasses.field(repr=False)
    _default_prompt: str | None = dataclasses.field(repr=False)  # a key of `prompts`
    _pools_prompt: bool = dataclasses.field(repr=False)

    @constructor
    @without_collecting()
    def load(
        cls,
        name: PathLike,
        *,
        int8: bool = False,
        revision: str | None = None,
        max_length: int | None = None,
        precision: str = "float32",
    ) -> Self:
        """Loads a sentence-transformers model, or a plain one with the pooling that they give it.

        - `name` is a name on the Hugging Face hub, or a folder.
        - `int8` rounds the weights as `jn.quantize` does, which is faster on a CPU.
        - `revision` is a branch, tag or commit on the hub.
        - `max_length` is the number of tokens at which a text is cut. By default it is the model's
          own limit.
        - `precision` is that of the matrix products, as for `Predictor`.
        """
        from jaxnets._pretrained.sentences import load_sentence_model
        from jaxnets._pretrained.weights import stored

        check_precision(precision)
        check_not_forked()
        found = load_sentence_model(hub.at_revision(name, revision), max_length)
        model, params, state = stored(found.checkpoint, int8)
        return cls(
            model,
            params,
            state,
            precision,
            width=found.width,
            prompts=found.prompts,
            _tokenizer=Subwords(found.tokenizer),
            _default_prompt=found.default_prompt,
            _pools_prompt=found.pools_prompt,
        )

    @property
    def max_length(self) -> int:
        """A text is cut at this many tokens, counting its prompt and special tokens."""
        return self._tokenizer.max_length

    @interruptible
    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize: bool = False,
        progress: bool = True,
    ) -> np.ndarray:
        """Returns the embeddings of `n` texts, as float32 `(n, width)`.

        A text's embedding does not depend on the other texts. A notice says how many texts were
        cut at `max_length`.

        - `texts` has strings, in a list, an array or a data frame's column.
        - `prompt` is put before each text. Pass `""` to turn off a model's default prompt.
        - `prompt_name` selects one of `prompts`, in place of `prompt`.
        - `normalize` scales each embedding to length 1, even if the model does not.
        - `progress` shows progress on standard error, when there are many texts.
        """
        texts, prompt = as_texts(texts), self._prompt(prompt, prompt_name)
        with Cuts() as cuts:
            if not progress or len(texts) < FEWEST_SHOWN:
                return self._embed(texts, prompt, normalize, lambda texts: None, cuts)
            with show_progress(len(texts), 0, True, "Embedding") as display:
                return self._embed(texts, prompt, normalize, progress_counter(display), cuts)

    def _embed(
        self,
        texts: list[str],
        prompt: str,
        normalize: bool,
        count: Callable[[int], None],
        cuts: Cuts,
        many: bool = False,
    ) -> np.ndarray:
        def new_runner(model: Checkpoint) -> Runner:
            return Runner(model, self.precision, self.width)

        run, keywords = self._prepared(new_runner), {}
        if prompt and not self._pools_prompt:
            keywords["prompt_length"] = np.int32(self._tokenizer.prompt_length(prompt))
        found = np.empty((len(texts), self.width), np.float32)
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some = [prompt + text for text in texts[start : start + TEXTS_AT_ONCE]]
            ids = self._tokenizer(some, cuts)
            cuts.count(some)
            for rows, embeddings in run(ids, many or start > 0, **keywords):
                # A model may be configured to truncate its embeddings.
                embeddings = embeddings[:, : self.width]
                if normalize:
                    lengths = np.sqrt(np.vecdot(embeddings, embeddings))[:, None]
                    embeddings = embeddings / np.maximum(lengths, 1e-12)
                found[start:][rows] = embeddings
                count(len(rows))
        return found

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise InputError("give a prompt or a prompt's name, not both")
            if not isinstance(prompt, str):
                raise TypeError(f"prompt: expected a string, got {prompt!r}")
        elif (name := self._default_prompt if name is None else name) is None:
            return ""
        elif name not in self.prompts:
            raise InputError(
                f"this model has no prompt named {name!r} (it has "
                f"{', '.join(self.prompts) or 'none'}); give the prompt's text instead"
            )
        else:
            prompt = self.prompts[name]
        if len(prompt) > _LONGEST_PROMPT:
            raise InputError(
                f"the prompt has {len(prompt):,} characters, and the limit is "
                f"{_LONGEST_PROMPT:,}; shorten it"
            )
        return prompt


def progress_counter(display: Display) -> Callable[[int], None]:
    """Returns a function that advances `display` by a number of finished texts."""
    done, reported = 0, display.start

    def count(texts: int) -> None:
        nonlocal done, reported
        done, now = done + texts, time.perf_counter()
        if done == display.steps or now - reported >= _SECONDS_A_REPORT:
            reported = now
            display.advance(done, display.steps)
            display.record({"texts_per_second": done / (now - display.start)})

    return count
