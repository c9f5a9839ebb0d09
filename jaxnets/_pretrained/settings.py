"""Reads the values in a model's JSON files, each against its type and its limit."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from jaxnets._errors import InputError
from jaxnets._pretrained import hub

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}
# The limits on sizes, all far above any real model's.
MOST_TOKENS, MOST_FEATURES, MOST_HEADS, MOST_LAYERS = 2**24, 2**20, 2**12, 2**10


@dataclasses.dataclass(frozen=True)
class Settings:
    """`given` is the content of the file at `path`. `reader` is the function that the user called.

    The methods take `otherwise` in place of a setting that is missing or null.
    """

    path: Path
    given: dict[str, Any]
    reader: str

    def changed(self, **settings: Any) -> Self:
        return dataclasses.replace(self, given=self.given | settings)

    def read_int(self, name: str, most: int, otherwise: Any = None, minimum: int = 1) -> int:
        value = self._get(name, otherwise)
        is_valid = type(value) is int and minimum <= value <= most
        return self._checked(name, value, is_valid, f"an integer from {minimum} to {most:,}")

    def read_ints(self, name: str, most: int, count: int | None = None) -> list[int]:
        """With a `count`, the list has that many, and one number stands for all of them."""
        value = self.given.get(name)
        values = [value] * count if count and not isinstance(value, list) else value
        is_valid = isinstance(values, list) and 0 < len(values) == (count or len(values))
        self._checked(name, value, is_valid, f"a list of {count or 'some'} integers")
        return [self.changed(**{name: own}).read_int(name, most) for own in values or ()]

    def read_number(self, name: str, otherwise: Any = None, minimum: float = 1e-24) -> Any:
        value = self._get(name, otherwise)
        is_valid = type(value) in (int, float) and minimum <= value < math.inf
        return self._checked(name, value, is_valid, f"at least {minimum:g}")

    def read_rate(self, name: str, otherwise: Any = None) -> Any:
        value = self._get(name, otherwise)
        return self._checked(
            name, value, type(value) in (int, float) and 0 <= value <= 1, "from 0 to 1"
        )

    def read_flag(self, name: str) -> bool:
        return bool(self.given.get(name))

    def read_choice(self, name: str, choices: Mapping[Any, Any], otherwise: Any = None) -> Any:
        if (value := self._get(name, otherwise)) not in list(choices):
            raise self.unsupported(name, value, choices)
        return choices[value]

    def read_activation(self, name: str, otherwise: Any = None) -> str:
        return self.read_choice(name, ACTIVATIONS, otherwise)

    def read_heads(self, name: str, features: int) -> int:
        heads = self.read_int(name, MOST_HEADS)
        if features % heads:
            raise hub.damaged(self.path, f"{heads} heads do not divide {features} features")
        return heads

    def read_token(self, name: str) -> int | None:
        """Returns the id in a setting, or None if there is none. Some configs make it negative."""
        value = self.given.get(name)
        is_unset = value is None or (type(value) is int and value < 0)
        return None if is_unset else self.read_int(name, MOST_TOKENS, minimum=0)

    def unsupported(self, name: str, value: Any, supported: Any) -> InputError:
        return hub.unsupported(self.path, name, value, supported, self.reader)

    def _get(self, name: str, otherwise: Any) -> Any:
        return otherwise if self.given.get(name) is None else self.given[name]

    def _checked(self, name: str, value: Any, is_valid: bool, expected: str) -> Any:
        if not is_valid:
            raise hub.damaged(self.path, f"expected {name} to be {expected}, got {value!r:.60}")
        return value
