"""Continues prompts with a language model. See docs/generation.md."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, overload

import jax
import numpy as np

from jaxnets._devices import check_not_forked, check_precision
from jaxnets._errors import InputError
from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets._lazy import without_collecting
from jaxnets._pretrained import hub
from jaxnets._pretrained.tokenizer.build import chat_settings, tokenizer_and_settings
from jaxnets.layers._base import Layer, Params, State
from jaxnets.predictor._decoding import Rules
from jaxnets.predictor._generation import (
    check_lengths,
    check_tokens,
    check_vocabulary,
    room_after,
    to_ends,
    to_penalty,
)
from jaxnets.predictor._inputs import context_of, encoder_of, prompt_context_of
from jaxnets.predictor._sampling import Sampling
from jaxnets.text._chat.conversations import Chats, Messages
from jaxnets.text._generator_loop import MOST_ROWS, Loop
from jaxnets.text._holding import Holder, constructor, replaceable
from jaxnets.text._texts import as_list, as_texts
from jaxnets.text._tokenizers.prompts import decode, decode_stream, encode_prompt, until
from jaxnets.training._data import Batch

_ANSWER_TOKENS = 256  # the most in a chat's answer, by default
# A call of a program takes about as long as a reader of a stream, or someone who has pressed
# Ctrl-C, can wait.
_STREAM_SECONDS, _CALL_SECONDS = 0.05, 0.5


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Generator(Holder):
    """A language model with its tokenizer, which continues texts and answers in chats.

    Get one from `load`, or construct one from your own model. The arguments are also attributes:

    - `model` is a layer that maps token ids `(..., time)` to logits, as for `jn.generate`.
    - `params` and `state` are the model's parameters and fixed arrays, as nested dicts.
    - `tokenizer` is a `tokenizers.Tokenizer` that neither pads nor truncates.
    - `end` has the ids of the tokens that end a text.
    - `start` is the id that stands for an empty prompt. With None, an empty prompt is refused.
    - `repetition_penalty` divides the positive logits of the tokens that a text already has, and
      multiplies their negative ones. `load` takes it from the model's `generation_config.json`.
    - `chat_template` is the Jinja source that turns messages into a prompt, or None.
    - `chat_variables` has the template's other values, such as `"eos_token"` or `"tools"`.
    - `cache` says whether to decode with a cache, as for `jn.generate`.
    - `precision` is that of the matrix products, as for `Predictor`.
    """

    tokenizer: Any = dataclasses.field(repr=False)
    end: tuple[int, ...]
    start: int | None
    repetition_penalty: float
    chat_template: str | None = dataclasses.field(repr=False)
    chat_variables: Mapping[str, Any] = dataclasses.field(repr=False)
    cache: bool = dataclasses.field(repr=False)

    @replaceable
    def __init__(
        self,
        model: Layer,
        params: Params,
        state: State,
        tokenizer: Any,
        *,
        end: tuple[int, ...] = (),
        start: int | None = None,
        repetition_penalty: float = 1.0,
        chat_template: str | None = None,
        chat_variables: Mapping[str, Any] | None = None,
        cache: bool = True,
        precision: str = "float32",
    ) -> None:
        to_penalty(repetition_penalty)
        if tokenizer.padding or tokenizer.truncation:
            raise InputError(
                "tokenizer: it would pad or cut prompts; call its no_padding() and no_truncation()"
            )
        super().__init__(
            model,
            params,
            state,
            precision,
            tokenizer=tokenizer,
            end=tuple(to_ends(end).tolist()),
            start=start,
            repetition_penalty=repetition_penalty,
            chat_template=chat_template,
            chat_variables=dict(chat_variables or {}),
            cache=cache,
        )

    @constructor
    @without_collecting()
    def load(
        cls,
        name: PathLike,
        *,
        int8: bool = False,
        revision: str | None = None,
        precision: str = "float32",
        adapters: PathLike | None = None,
    ) -> Self:
        """Loads a pretrained GPT-2, Llama, Mistral, Qwen2, Qwen3 or T5 model.

        - `name` is a name on the Hugging Face hub, or a folder.
        - `int8` rounds the weights as `jn.quantize` does, which is faster on a CPU.
        - `revision` is a branch, tag or commit on the hub.
        - `precision` is that of the matrix products, as for `Predictor`.
        - `adapters` is a folder or a file that `jn.load_lora` reads. They are merged into the
          weights, before any rounding.
        """
        from jaxnets._pretrained.config import GENERATING
        from jaxnets._pretrained.load import config_of, generation_settings, load_with_head
        from jaxnets._pretrained.weights import stored, with_adapters

        check_precision(precision)
        check_not_forked()
        source = hub.at_revision(name, revision)
        config = config_of(source, "Generator")
        if not (heads := [head for head in GENERATING if head in config.architecture.heads]):
            raise InputError(
                f"{source} is a {config.given['model_type']}, which writes no text; choose a "
                "language model, such as distilbert/distilgpt2"
            )
        settings = generation_settings(source, config)
        start = settings.read_token("bos_token_id")
        penalty = settings.read_number("repetition_penalty", 1.0)
        if (first := settings.read_token("decoder_start_token_id")) is not None:
            config = config.changed(decoder_start_token_id=first)
        tokenizer, tokenizer_settings = tokenizer_and_settings(source, {})
        template, variables = chat_settings(source, tokenizer_settings)
        loaded = load_with_head(source, config, head=heads[0])
        loaded = loaded if adapters is None else with_adapters(loaded, adapters)
        model, params, state = stored(loaded, int8)
        return cls(
            model,
            params,
            state,
            tokenizer,
            end=tuple(loaded.metadata["end"]),
            start=start,
            repetition_penalty=penalty,
            chat_template=template,
            chat_variables=variables,
            precision=precision,
        )

    @overload
    def generate(self, prompt: str, max_tokens: int = ..., **options: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], max_tokens: int = ..., **options: Any) -> list[str]: ...
    @interruptible
    def generate(self, prompt: Any, max_tokens: int = 40, **options: Any) -> Any:
        """Returns the text that continues `prompt`, or an encoder-decoder's output for it.

        For a list of `n` prompts, it returns a list of `n` texts. Each stops at an end token, or
        after `max_tokens` tokens. `options` may have:

        - `temperature`, `top_k` and `top_p`, as for `jn.generate`, and a `seed` or a `key`. With
          none of these, decoding is greedy. Sampling with neither a seed nor a key gives a
          different text on each call.
        - `stop`, a string or several. The text ends before the first of them.
        - `repetition_penalty`, in place of the generator's own.
        """
        if isinstance(prompt, str):
            return self.generate([prompt], max_tokens, **options)[0]
        return self._texts(self._request(self._encoded(prompt), max_tokens, options))

    def stream(self, prompt: str, max_tokens: int = 40, **options: Any) -> Iterator[str]:
        """Returns an iterator over the continuation of one prompt, as it is generated.

        The pieces are strings of whole characters. The arguments are those of `generate`.
        """
        return self._stream(self._request(self._encoded([prompt]), max_tokens, options))

    @interruptible
    def chat(self, messages: Any, max_tokens: int | None = None, **options: Any) -> Any:
        """Returns the assistant's next answer in a conversation.

        `messages` is a list of dicts such as `{"role": "user", "content": "Hello"}`, or a string
        for one message from the user. For a list of `n` such conversations, it returns a list of
        `n` answers. A message's text is never read as the model's special tokens.

        `max_tokens` is 256 by default, or as many as the context has room for. `options` are those
        of `generate`.
        """
        is_listed = isinstance(messages, list | tuple) and len(messages) > 0
        is_many = is_listed and not isinstance(messages[0], Mapping)
        prompts = list(map(self._chats().prompt, messages if is_many else [messages]))
        limits, answers = [self._answer_limit(own, max_tokens) for own in prompts], dict[int, str]()
        for limit in dict.fromkeys(limits):  # a long conversation must not shorten the others
            rows = [i for i, own in enumerate(limits) if own == limit]
            request = self._request([prompts[i] for i in rows], limit, options, continues=False)
            answers |= zip(rows, self._texts(request), strict=True)
        return [answers[i] for i in range(len(prompts))] if is_many else answers[0]

    def stream_chat(
        self, messages: Messages, max_tokens: int | None = None, **options: Any
    ) -> Iterator[str]:
        """Returns an iterator over one conversation's answer, as `stream` does for a prompt."""
        prompt = self._chats().prompt(messages)
        limit = self._answer_limit(prompt, max_tokens)
        return self._stream(self._request([prompt], limit, options, continues=False))

    def encode_chats(self, conversations: Iterable[Messages]) -> Batch:
        """Returns a `jn.Batch` with which `jn.fit` teaches a model the assistant's answers.

        Each conversation is a list of messages, as for `chat`. `x` has its ids, and `y` those that
        follow them, each `(conversations, time)`. `mask` is False for the padding at the end.
        `weights` is 1 where `y` is part of an answer or the token that ends one, and otherwise 0.
        """
        chats, examples = self._chats(), []
        for i, messages in enumerate(as_list("conversations", conversations)):
            try:
                examples.append(chats.example(messages))
                check_lengths(self.model, [len(examples[-1][0]) - 1], 0)
            except InputError as error:
                raise InputError(f"conversation {i}: {error}") from None
        lengths = np.array([len(ids) for ids, _ in examples], np.intp)
        kept = np.arange(lengths.max(initial=1)) < lengths[:, None]
        ids, weights = np.zeros(kept.shape, np.int32), np.zeros(kept.shape, np.float32)
        for i, length in enumerate(lengths):
            ids[i, :length], weights[i, :length] = examples[i]
        return Batch(ids[:, :-1], ids[:, 1:], kept[:, 1:], weights[:, 1:])

    def _chats(self) -> Chats:
        if self.chat_template is None:
            raise InputError(
                "the model has no chat template; give it plain prompts, or choose a chat model, "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        return Chats(
            self.tokenizer, self.chat_template, self.chat_variables, context_of(self.model)
        )

    def _answer_limit(self, prompt: list[int], given: int | None) -> int:
        room = max(room_after(self.model, len(prompt)), 0)
        return min(room, _ANSWER_TOKENS) if given is None else given

    def _encoded(self, prompts: Iterable[str]) -> list[list[int]]:
        empty, context = [] if self.start is None else [self.start], prompt_context_of(self.model)
        return [encode_prompt(self.tokenizer, text, context) or empty for text in as_texts(prompts)]

    def _request(
        self, prompts: list[list[int]], max_tokens: Any, options: Any, continues: bool = True
    ) -> "_Request":
        check_lengths(self.model, list(map(len, prompts)), max_tokens)
        if prompts:
            check_vocabulary(self.model, np.concatenate(prompts))
        options = dict(options)
        stop, penalty = options.pop("stop", None), options.pop("repetition_penalty", None)
        stops = (
            list(stop) if isinstance(stop, list | tuple | set) else [] if stop is None else [stop]
        )
        if not all(isinstance(own, str) and own for own in stops):
            raise InputError(f"stop: expected one or more strings that are not empty, got {stop!r}")
        penalty = to_penalty(self.repetition_penalty if penalty is None else penalty)
        rules = Rules(to_sampling(**options), np.array(self.end, np.int32), np.int32(0), penalty)
        return _Request(
            prompts, int(max_tokens), rules, stops, continues and not encoder_of(self.model)
        )

    def _texts(self, request: "_Request") -> list[str]:
        prompts, rules = request.prompts, request.rules
        texts, order = [""] * len(prompts), np.argsort(list(map(len, prompts)), kind="stable")
        for first in range(0, len(order), MOST_ROWS):
            rows, key = order[first : first + MOST_ROWS], rules.sampling.key
            if first and key is not None:
                key = jax.random.fold_in(key, request.max_tokens)
                rules = rules._replace(sampling=rules.sampling._replace(key=key))
            some = request._replace(prompts=[prompts[row] for row in rows], rules=rules)
            steps = self._steps(some, _STREAM_SECONDS if request.stops else _CALL_SECONDS)
            # Each row asks for steps until it has ended, so none is computed after the last has.
            for i, own in enumerate(itertools.tee(steps, len(rows))):
                texts[rows[i]] = self._text(some, i, own)
        return texts

    def _text(self, request: "_Request", row: int, steps: Iterable[list[int]]) -> str:
        if request.stops:
            return "".join(self._pieces(request, row, steps))
        before, new = request.before(row), list(self._tokens(row, steps))
        return decode(self.tokenizer, before + new)[len(decode(self.tokenizer, before)) :]

    def _stream(self, request: "_Request") -> Iterator[str]:
        step = interruptible(functools.partial(next, self._steps(request, _STREAM_SECONDS), None))
        return self._pieces(request, 0, iter(step, None))

    def _pieces(self, request: "_Request", row: int, steps: Iterable[list[int]]) -> Iterator[str]:
        pieces = decode_stream(self.tokenizer, request.before(row), self._tokens(row, steps))
        return until(pieces, request.stops)

    def _tokens(self, row: int, steps: Iterable[list[int]]) -> Iterator[int]:
        return itertools.takewhile(lambda a: a not in self.end, (step[row] for step in steps))

    def _steps(self, request: "_Request", seconds: float) -> Iterator[list[int]]:
        """Yields, at each step, the next token of each prompt."""
        if not request.max_tokens:
            return
        loop = self._prepared(lambda model: Loop(model, self.cache, self.precision), self.cache)
        for tokens in loop(request.prompts, request.max_tokens, request.rules, seconds):
            check_tokens(tokens)
            yield tokens


class _Request(NamedTuple):
    """One call's checked arguments. `continues` is False where the new text stands by itself."""

    prompts: list[list[int]]
    max_tokens: int
    rules: Rules
    stops: list[str]
    continues: bool

    def before(self, row: int) -> list[int]:
        """The ids to decode new ones after, since some tokenizers drop a text's first space."""
        return self.prompts[row] if self.continues else []


def to_sampling(
    *,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    seed: int | None = None,
    key: Any = None,
    **others: Any,
) -> Sampling:
    if others:
        raise TypeError(
            "expected keywords among max_tokens, temperature, top_k, top_p, seed, key, stop and "
            f"repetition_penalty, got {', '.join(others)}. A template's go in chat_variables"
        )
    if seed is not None and key is not None:
        raise InputError("give a seed or a key, not both")
    if key is None and any(given is not None for given in (temperature, top_k, top_p, seed)):
        key = jax.random.key(np.random.default_rng().integers(2**31) if seed is None else seed)
    return Sampling.checked(key, temperature, top_k, top_p)
