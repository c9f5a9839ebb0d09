"""Marks layers whose inner values a gradient computes again. See docs/scale.md."""

from typing import Any, TypeVar

from jaxnets._errors import InputError
from jaxnets.layers._base import Layer
from jaxnets.layers._checks import check_model
from jaxnets.layers._composite import Composite
from jaxnets.layers._paths import Globs, Patterns, walk
from jaxnets.layers._scan import BLOCK, Scan
from jaxnets.layers._transformer import TransformerEncoder

L = TypeVar("L", bound=Layer)


def remat(model: L, at: Patterns | None = None) -> L:
    """Returns the model with some layers rematerialised, as by `jax.checkpoint`.

    A gradient then keeps only the input of such a layer, and computes the rest again. That saves
    memory, and takes about one more forward pass. The new model has the same paths, arrays and
    results, and can be saved.

    `at` is one or more glob patterns over the paths that `jn.summary` shows. Where a layer matches,
    those inside it are left alone, but one that is or holds a `TransformerEncoder` or a `Scan`
    stands for each of that stack's blocks. By default it is the blocks of all such stacks, or if
    there are none, the model's children that are composites.

    >>> import jaxnets as jn
    >>> model = jn.TransformerEncoder(jn.TransformerBlock(8, 2), layers=12)
    >>> jn.summary(remat(model)) == jn.summary(model)
    True
    """
    check_model(model)
    if at is None:
        new = _marked(model, "", lambda path, layer: False, in_stacks=True)
        if new is model:
            new = _marked(model, "", lambda path, layer: layer._is_composite)
    else:
        globs = Globs("at", at)
        globs.check([path for path, _ in walk(model)])
        new = _marked(model, "", lambda path, layer: globs.match(path))
    if new is model:
        raise InputError(
            f"at: it leaves no layer of {model!r} to rematerialise; group layers into blocks with "
            "jn.Sequential, or name some"
        )
    return new


def _marked(layer: Any, prefix: str, is_chosen: Any, in_stacks: bool = False) -> Any:
    """Marks the outermost chosen layers inside `layer`, or returns it as it is."""
    if in_stacks and isinstance(layer, Scan | TransformerEncoder):
        return _with_blocks_marked(layer)
    if isinstance(layer, Scan):
        names = layer._children
        if names and all(is_chosen(prefix + name, child) for name, child in names.items()):
            return _with_blocks_marked(layer)
        block = _marked(layer.block, prefix, is_chosen, in_stacks)
        return layer if block is layer.block else layer._with(block=block)
    for name, child in (layer._children if isinstance(layer, Composite) else {}).items():
        path = prefix + name
        if not is_chosen(path, child):
            new = _marked(child, f"{path}/", is_chosen, in_stacks)
        elif (new := _marked(child, f"{path}/", lambda *_: False, in_stacks=True)) is child:
            layer = layer._with(_recomputed=tuple(sorted({*layer._recomputed, name})))
        layer = layer if new is child else layer._with_child(name, new)
    return layer


def _with_blocks_marked(stack: Scan | TransformerEncoder) -> Layer:
    names = [BLOCK] if isinstance(stack, Scan) else list(stack._children)[: stack.layers]
    return stack._with(_recomputed=tuple(names))
