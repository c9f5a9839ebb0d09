"""Which axis of each built-in layer's arrays `sharding="tensor"` splits, as in Megatron-LM.

A dense layer that is split by outputs is followed by one that is split by inputs. Each device then
works on its own heads or hidden features, and the pair needs one sum across the devices.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxnets.layers._attention import MultiHeadAttention
from jaxnets.layers._base import Layer
from jaxnets.layers._containers import Residual, Sequential
from jaxnets.layers._dense import MLP, Dense, GatedMLP
from jaxnets.layers._embedding import Embedding, EmbeddingBag
from jaxnets.layers._int8 import Int8Dense
from jaxnets.layers._language import LanguageModel
from jaxnets.layers._lora import LoRA
from jaxnets.layers._paths import layers_of

INPUTS, OUTPUTS = -2, -1  # the axes of a weight


class Split(NamedTuple):
    """An array's axis, counted from the end, and the number of any heads along it."""

    axis: int
    heads: int | None = None


def splits(model: Layer, devices: int) -> dict[str, Split]:
    """Returns how to split each array that has a rule, by its path. Some paths may not exist."""
    layers, found = layers_of(model), dict[str, Split]()
    if _is_dense(layers[""]):
        return _of_dense(layers[""], _of_head(layers[""], devices))
    for path, layer in layers.items():
        prefix = f"{path}/" if path else ""
        found |= {prefix + name: split for name, split in _of_table(layer, devices).items()}
        for child, split in _dense_children(layer, devices):
            own = _of_dense(layers[prefix + child], split)
            found |= {f"{prefix}{child}/{name}": split for name, split in own.items()}
    return found


def _of_table(layer: Layer, devices: int) -> dict[str, Split]:
    """Vocabularies come in odd sizes, so a table whose rows do not divide is split by features."""
    if not isinstance(layer, Embedding | EmbeddingBag):
        return {}
    if not layer.vocabulary % devices:
        return {"table": Split(-2), "int8_table": Split(-2), "scale": Split(-1)}
    names = () if layer.features % devices else ("table", "int8_table", "spread", "mean")
    return dict.fromkeys(names, Split(-1))


def _is_dense(layer: Layer) -> bool:
    return isinstance(layer, Dense | Int8Dense | LoRA)


def _of_head(layer: Any, devices: int) -> Split | None:
    """A dense layer with no partner is split by whichever axis divides, and may stay whole."""
    dense = layer.base if isinstance(layer, LoRA) else layer
    if not dense.outputs % devices:
        return Split(OUTPUTS)
    return None if dense.inputs % devices else Split(INPUTS)


def _dense_children(layer: Any, devices: int) -> Iterator[tuple[str, Split | None]]:
    if isinstance(layer, MultiHeadAttention):
        shared = layer.kv_heads or layer.heads
        yield from [("0_query", Split(OUTPUTS, layer.heads)), ("4_output", Split(INPUTS))]
        if not shared % devices:  # otherwise every device has all the keys and values
            yield from [("1_key", Split(OUTPUTS)), ("2_value", Split(OUTPUTS))]
    elif isinstance(layer, GatedMLP):
        yield from [("0_gate", Split(OUTPUTS)), ("2_up", Split(OUTPUTS)), ("4_down", Split(INPUTS))]
    elif isinstance(layer, LanguageModel | MLP | Residual | Sequential):
        children = layer._children
        names = [name for name in children if _is_dense(children[name]) and name != "shortcut"]
        if len(names) % 2:
            yield (last := names.pop()), _of_head(children[last], devices)
        yield from ((name, Split(INPUTS if i % 2 else OUTPUTS)) for i, name in enumerate(names))


def _of_dense(layer: Layer, split: Split | None) -> dict[str, Split]:
    if split is None or not _is_dense(layer):
        return {}
    if isinstance(layer, LoRA):
        base = {f"base/{name}": own for name, own in _of_dense(layer.base, split).items()}
        return base | {"lora_b/weight" if split.axis == OUTPUTS else "lora_a/weight": split}
    rows = ("bias", "scale") if split.axis == OUTPUTS else ()
    return dict.fromkeys(("weight", "int8_weight", *rows), split)
