"""The two conversions. Each undoes the other instead of wrapping its result again."""

from collections.abc import Callable

from flax import nnx
from jax import Array

from jaxnets.checkpoint import Checkpoint
from jaxnets.interop._flax.layer import Builder, FlaxCode, FromFlax
from jaxnets.interop._flax.module import ToFlax
from jaxnets.interop._flax.variables import part_of, values
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model


def to_flax(
    model: Layer, params: Params, state: State | None = None, *, rngs: nnx.Rngs | None = None
) -> nnx.Module:
    """`model` as a module, called as `module(x, mask=None, **keywords_of_apply)`.

    `x`, `mask` and the output have the shapes that they have in `model.apply`. Parameters become
    `nnx.Param` and state `nnx.BatchStat`, with their shapes kept. Like Flax's own modules it starts
    in training mode, and `.train()` and `.eval()` switch it. `from_flax` is the way back.

    Args:
        model: Any layer. One that `from_flax` made becomes a module of its first class again.
        params: Its parameters.
        state: Its state, if it has any.
        rngs: Seeds dropout, from the stream of that name; None for `nnx.Rngs(0)`.
    """
    check_model(model)
    rngs = nnx.Rngs(0) if rngs is None else rngs
    if isinstance(model, FromFlax):
        return model._merge(params, state, rngs["dropout"](), training=True)
    return ToFlax(model, params, state or {}, rngs)


def from_flax(
    module: nnx.Module | Builder, *, output_mask: Callable[[Array], Array | None] | None = None
) -> Checkpoint:
    """An NNX module as `model, params, state`. The module itself is left as it is.

    `model.apply(params, x, mask=mask)` takes and gives the shapes that the module does. A mask has
    the leading axes of `x`, such as `(batch, time)` for `(batch, time, features)`.

    `params` holds its `nnx.Param`s, and `state` its other arrays but for the random streams, which
    follow the key of `apply_train`. `jn.save` refuses the model, since it is defined by code.

    Args:
        module: A module; or a function from `nnx.Rngs` to one, without which `model.init` and
            `model.init_state` cannot know its initialisers, and raise.
        output_mask: The output's mask given the input's, if it differs; None ends the mask.
    """
    build = None
    if not isinstance(module, nnx.Module) and callable(module) and not isinstance(module, type):
        build, module = module, module(nnx.Rngs(0))
    if not isinstance(module, nnx.Module):
        raise TypeError(f"from_flax: expected an nnx.Module, or a function to one, got {module!r}")
    if isinstance(module, ToFlax) and output_mask is None:
        return Checkpoint(module.model, values(module.params), values(module.state))
    model = FromFlax(FlaxCode.of(module), build, output_mask)
    return Checkpoint(model, part_of(module, "params"), part_of(module, "state"))
