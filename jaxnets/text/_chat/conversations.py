"""Turns a conversation into ids, and finds the assistant's tokens among them."""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxnets._errors import InputError
from jaxnets.text._chat.template import render
from jaxnets.text._tokenizers.prompts import MOST_CHARACTERS, checked_prompt, special_tokens

Messages = str | Sequence[Mapping[str, Any]]
# Unicode reserves these two for a program's own use.
_BREAK = "\ufdd0"  # goes inside a special token's text in a message, so that it stays text
_STAND_IN = "\ufdd1"  # takes an answer's place, to show where the template puts it


class Chats:
    """A tokenizer with its chat template, and the values of that template's variables."""

    def __init__(
        self, tokenizer: Any, template: str, variables: Mapping[str, Any], context: int | None
    ) -> None:
        self._tokenizer, self._template, self._context = tokenizer, template, context
        self._variables = {"tools": None, "documents": None, **variables}
        self._special = special_tokens(tokenizer)
        # Each match is the first character of a special token, since two tokens may overlap.
        starts = (
            f"{re.escape(a[0])}(?={re.escape(a[1:])})" for a in self._special.values() if a[1:]
        )
        self._starts = re.compile("|".join(starts) or "(?!)")

    def prompt(self, messages: Messages) -> list[int]:
        """Returns the ids of a conversation, up to where the assistant's next answer begins."""
        return self._encoded(self._rendered(self._checked(messages), is_open=True)).ids

    def example(self, messages: Messages) -> tuple[list[int], np.ndarray]:
        """Returns the ids of a whole conversation, and which of them the assistant wrote.

        Those of an answer go up to the special token that ends it, which the model must learn too.
        """
        turns = self._checked(messages)
        text = self._rendered(turns)
        encoding = self._encoded(text)
        ids, (starts, ends) = encoding.ids, np.reshape(encoding.offsets, (-1, 2)).T
        is_answer = np.zeros(len(ids), bool)
        for i in (i for i, turn in enumerate(turns) if turn["role"] == "assistant"):
            stand_in = {"role": "assistant", "content": _STAND_IN}
            other = self._rendered([*turns[:i], stand_in, *turns[i + 1 :]])
            if _STAND_IN not in other:
                continue
            begin = _shared(text, other)
            end = len(text) - _shared(text[begin:][::-1], other[begin:][::-1])
            # The model also writes any markup between the prompt and the answer, such as <think>.
            if i and text.startswith(prompt := self._rendered(turns[:i], is_open=True)):
                begin = min(begin, len(prompt))
            first, last = ends.searchsorted(begin, "right"), starts.searchsorted(end)
            closing = last
            while closing < len(ids) and not text[starts[closing] : ends[closing]].strip():
                closing += 1
            is_closed = closing < len(ids) and ids[closing] in self._special
            is_answer[first : closing + 1 if is_closed else last] = True
        if not is_answer[1:].any():
            raise InputError("it has no answer to learn from; add one, with the role 'assistant'")
        return ids, is_answer

    def _checked(self, messages: Any) -> list[dict[str, Any]]:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not isinstance(messages, list | tuple | np.ndarray) or not len(messages):
            raise InputError(f"messages: expected a list of one or more, got {messages!r:.60}")
        for i, turn in enumerate(messages):
            is_whole = isinstance(turn, Mapping) and isinstance(turn.get("role"), str)
            if not is_whole or not (isinstance(turn.get("content"), str) or turn.get("tool_calls")):
                raise InputError(
                    'messages: expected each to be like {"role": "user", "content": "Hello"}, '
                    f"got {turn!r:.60} at position {i}"
                )
        if (size := sum(len(turn.get("content") or "") for turn in messages)) > MOST_CHARACTERS:
            raise InputError(
                f"a conversation has {size:,} characters, and the limit is {MOST_CHARACTERS:,}; "
                "shorten it"
            )
        return self._as_text(list(messages))

    def _as_text(self, value: Any) -> Any:
        """Returns a message, or a part of one, in which nothing can pass for the model's markup."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            return {self._as_text(name): self._as_text(own) for name, own in value.items()}
        return list(map(self._as_text, value)) if isinstance(value, list | tuple) else value

    def _rendered(self, turns: list[Any], is_open: bool = False) -> str:
        own = {"messages": turns, "add_generation_prompt": is_open}
        return render(self._template, self._variables | own)

    def _encoded(self, text: str) -> Any:
        tokenizer = _without_breaks(self._tokenizer) if _BREAK in text else self._tokenizer
        text = checked_prompt(tokenizer, text, self._context)
        return tokenizer.encode(text, add_special_tokens=False)


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - these are no paths


@functools.lru_cache(1)
def _without_breaks(tokenizer: Any) -> Any:
    """Returns a copy that deletes each `_BREAK`, once it has looked for its special tokens."""
    spec = json.loads(tokenizer.to_str())
    deletion = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
    steps = list(filter(None, [deletion, spec["normalizer"]]))
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in spec["added_tokens"]:
        token["normalized"] &= not token["special"]
    return type(tokenizer).from_str(json.dumps(spec))
