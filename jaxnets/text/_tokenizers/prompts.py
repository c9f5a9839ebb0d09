"""Turns a language model's prompt into ids, and the ids that it writes into text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxnets._errors import InputError

MOST_CHARACTERS = 10_000_000  # a million tokens of English have about half as many
_SLICE = 2**15  # the characters of a long prompt that are counted at a time
_SLACK = 16  # more tokens than cutting a text in two adds
_WINDOW = 8  # the tokens before a new one that can affect its text; a character has 4 at most
_BYTE = re.compile("<0x[0-9A-F]{2}>")


def checked_prompt(tokenizer: Any, prompt: str, context: int | None) -> str:
    """Returns a prompt that can be tokenised. One far longer than `context` is refused quickly."""
    if len(prompt) > MOST_CHARACTERS:
        raise InputError(
            f"a prompt has {len(prompt):,} characters, and the limit is {MOST_CHARACTERS:,}; "
            "shorten it"
        )
    prompt = prompt.encode(errors="replace").decode()  # `tokenizers` rejects lone surrogates
    if context and len(prompt) > _SLICE:
        slices = (prompt[start : start + _SLICE] for start in range(0, len(prompt), _SLICE))
        counts = itertools.accumulate(len(tokenizer.encode(part)) - _SLACK for part in slices)
        if any(count > context for count in counts):
            raise InputError(
                f"a prompt has more than {context} tokens, and the model's context is {context}; "
                "shorten it"
            )
    return prompt


def encode_prompt(tokenizer: Any, prompt: str, context: int | None) -> list[int]:
    encoding = tokenizer.encode(checked_prompt(tokenizer, prompt, context))
    ids, is_added = encoding.ids, encoding.special_tokens_mask
    own = [i for i, added in zip(ids, is_added, strict=True) if not added]
    # A prompt that begins with the start token is in the model's markup, and needs nothing added.
    return own if own and is_added[0] and own[0] == ids[0] else ids


def decode(tokenizer: Any, ids: list[int]) -> str:
    """Returns the text of `ids`, with a replacement character for each broken character."""
    if tokenizer.decoder is None or tokenizer.decoder.decode(["<0x41>"]) != "A":
        return tokenizer.decode(ids)
    # This tokenizer spells rare characters in bytes, and would replace a whole run of bytes if any
    # character in it were broken.
    special = special_tokens(tokenizer)
    tokens = filter(None, (tokenizer.id_to_token(i) for i in ids if i not in special))
    mended: list[str] = []
    for is_bytes, run in itertools.groupby(tokens, lambda token: bool(_BYTE.fullmatch(token))):
        if is_bytes:
            text = bytes(int(token[1:-1], 16) for token in run).decode(errors="replace")
            mended += (f"<0x{byte:02X}>" for byte in text.encode())
        else:
            mended += run
    return tokenizer.decoder.decode(mended)


def decode_stream(tokenizer: Any, prompt: list[int], new: Iterable[int]) -> Iterator[str]:
    """Yields the text of the ids `new`, which follow `prompt`, in pieces of whole characters.

    Each id takes the same time, since it is decoded with only the few before it.
    """
    special = special_tokens(tokenizer)

    def has_text(token: int) -> bool:
        return token not in special and tokenizer.id_to_token(token) is not None

    window = list(filter(has_text, prompt))[-_WINDOW:]
    held = ""  # a last replacement character, which more bytes may turn into another
    for token in filter(has_text, new):
        shown = len(decode(tokenizer, window)) - len(held)
        piece = decode(tokenizer, [*window, token])[shown:]
        window = [*window, token][-_WINDOW:]
        held = piece[-1] if piece.endswith("\N{REPLACEMENT CHARACTER}") else ""
        if piece := piece.removesuffix(held):
            yield piece
    if held:
        yield held


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Yields the text before the first of `stops`. What may begin one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        is_open = (any(stop.startswith(held[i:]) for stop in stops) for i in range(len(held)))
        if sure := next(itertools.compress(itertools.count(), is_open), len(held)):
            yield held[:sure]
            held = held[sure:]
    if held:
        yield held


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {
        i: token.content
        for i, token in tokenizer.get_added_tokens_decoder().items()
        if token.special
    }
