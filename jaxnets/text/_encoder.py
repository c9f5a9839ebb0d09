"""Texts to embeddings, with a pretrained encoder. See docs/pretrained.md."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import numpy as np

from jaxnets import _hub
from jaxnets._devices import check_not_forked, check_precision
from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._surgery import quantize
from jaxnets.layers._base import Layer, Params, State
from jaxnets.text._running import Runnable, Runner, as_texts
from jaxnets.text._tokenizers.subwords import Subwords
from jaxnets.training._progress import Display, show_progress

TEXTS_AT_ONCE = 2048  # bounds the memory that their tokens take
FEWEST_SHOWN = 200  # texts that get a progress bar
_SECONDS_A_REPORT = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder(Runnable):
    """Gives texts the embeddings that sentence-transformers does. Get one from `load`.

    Attributes:
        model: From token ids and their mask, `(..., time)`, to embeddings.
        params: Its parameters, a nested dict of arrays.
        state: Its fixed arrays, likewise.
        width: The length of an embedding.
        prompts: The model's own, by name, such as `{"query": "query: "}`.
        precision: Of its float32 matrix products, as for `Predictor`.
    """

    model: Layer = dataclasses.field(repr=False)
    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    width: int
    prompts: Mapping[str, str]
    precision: str = dataclasses.field(repr=False)
    _tokenizer: Subwords = dataclasses.field(repr=False)
    _default_prompt: str | None = dataclasses.field(repr=False)  # its name
    _pools_prompt: bool = dataclasses.field(repr=False)

    @classmethod
    def load(
        cls,
        name: PathLike,
        *,
        int8: bool = False,
        revision: str | None = None,
        max_length: int | None = None,
        precision: str = "float32",
    ) -> Self:
        """A sentence-transformers model, or a plain encoder, whose tokens are then averaged.

        Args:
            name: A name on the Hugging Face hub, or a folder.
            int8: Round the weights as `jn.quantize` does: about twice as fast on a CPU.
            revision: A branch, tag or commit on the hub.
            max_length: The tokens at which a text is cut; by default, the model's own limit.
            precision: Of float32 matrix products on a GPU: `"float32"`, or the faster and coarser
                `"tensorfloat32"` or `"bfloat16"`.
        """
        from jaxnets.interop._pretrained.sentences import load_sentence_model

        check_precision(precision)
        check_not_forked()
        found = load_sentence_model(_hub.at_revision(name, revision), max_length)
        model, params, state = quantize(*found.checkpoint) if int8 else found.checkpoint
        private = Subwords(found.tokenizer), found.default_prompt, found.pools_prompt
        return cls(model, params, state, found.width, found.prompts, precision, *private)

    @property
    def max_length(self) -> int:
        """The tokens at which a text is cut, its prompt and special tokens included."""
        return self._tokenizer.max_length

    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize: bool = False,
        progress: bool = True,
    ) -> np.ndarray:
        """For `n` texts, float32 `(n, width)`. A text's embedding owes nothing to the others.

        Args:
            texts: Strings, in a list, an array or a data frame's column.
            prompt: To put before each text; `""` for none, if the model has a default.
            prompt_name: One of `prompts`, in place of `prompt`.
            normalize: Give each embedding length 1, even if the model does not.
            progress: Show progress on standard error, for more than a few texts.
        """
        texts, prompt = as_texts(texts), self._prompt(prompt, prompt_name)
        shown = progress and len(texts) >= FEWEST_SHOWN
        with show_progress(len(texts), 0, shown, "Embedding") as display:
            return self._embed(texts, prompt, normalize, counter(display))

    def _embed(
        self, texts: list[str], prompt: str, normalize: bool, count: Callable[[int], None],
        many: bool = False,
    ) -> np.ndarray:  # fmt: skip
        arrays, keywords = (self.model, self.params, self.state), {}
        run = self._kept(lambda: Runner(*arrays, self.precision, self.width))
        if prompt and not self._pools_prompt:
            keywords["prompt_length"] = np.int32(self._tokenizer.count_opening(prompt))
        found = np.empty((len(texts), self.width), np.float32)
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            ids = self._tokenizer([prompt + text for text in texts[start : start + TEXTS_AT_ONCE]])
            for rows, embeddings in run(ids, many or start > 0, **keywords):
                embeddings = embeddings[:, : self.width]  # a model may keep only the first numbers
                if normalize:
                    lengths = np.linalg.norm(embeddings, axis=-1, keepdims=True)
                    embeddings = embeddings / np.maximum(lengths, 1e-12)
                found[start + rows] = embeddings
                count(len(rows))
        return found

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise InputError("give a prompt or a prompt's name, not both")
            if not isinstance(prompt, str):
                raise TypeError(f"prompt: expected a string, got {prompt!r}")
            return prompt
        if (name := self._default_prompt if name is None else name) is None:
            return ""
        if name not in self.prompts:
            raise InputError(
                f"this model has no prompt named {name!r} (it has "
                f"{', '.join(self.prompts) or 'none'}); give the prompt's text instead"
            )
        return self.prompts[name]


def counter(display: Display) -> Callable[[int], None]:
    """A function that tells `display` of so many more texts."""
    done, reported = 0, display.start

    def count(texts: int) -> None:
        nonlocal done, reported
        done, now = done + texts, time.perf_counter()
        if done == display.steps or now - reported >= _SECONDS_A_REPORT:
            reported = now
            display.advance(done, display.steps)
            display.record({"texts_per_second": done / (now - display.start)})

    return count
