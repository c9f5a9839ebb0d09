"""`fit`: checks its arguments, resolves their defaults, and runs the loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnets._devices import choose_devices, without_mesh
from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._transforms.layout import Sharding, current_mesh, default_mesh, existing_layout
from jaxnets._trees import astype, has_float64, name_of, to_host
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._paths import Patterns
from jaxnets.training._checkpointing import saved_fingerprint
from jaxnets.training._data import Shuffled, Stream, as_examples
from jaxnets.training._loop import CHECKPOINT_SECONDS, Result, run_loop
from jaxnets.training._run import FitConfig, Start, check_counts
from jaxnets.training._scorer import Measure
from jaxnets.training._state import TrainState
from jaxnets.training._step import Trainer, check_arrays
from jaxnets_kernels import is_on_mesh


def fit(
    model: Layer,
    data: Any,
    *,
    loss: Measure,
    optimizer: Any,
    key: Array,
    epochs: int | None = None,
    batch_size: int = 32,
    accumulate: int = 1,
    max_steps: int | None = None,
    params: Params | None = None,
    state: State | None = None,
    opt_state: Any = None,
    start: Result | None = None,
    trainable: Patterns | None = None,
    weights: Any = None,
    ema: float | None = None,
    sparse: bool | None = None,
    precision: str | None = None,
    callbacks: Sequence[Callable[..., Any]] = (),
    progress: bool = True,
    validation: Any = None,
    metrics: Mapping[str, Measure] | None = None,
    validation_metrics: Mapping[str, Callable[..., Any]] | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    monitor: str | None = None,
    learning_rate: float | Callable[[Any], Any] | None = None,
    folder: PathLike | None = None,
    resume: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    settings: Mapping[str, Any] | None = None,
    devices: Sequence[Any] | None = None,
    mesh: jax.sharding.Mesh | None = None,
    sharding: Sharding | None = None,
) -> Result:
    """Trains `model` on shuffled batches; returns `.params`, `.state` and `.history`.

    On CPU, the same key, data and devices give the same result bit for bit, resumed or not.

    Args:
        model: Any layer.
        data: `(x, y)`, `(x, y, mask)` or a `Batch`: arrays `(examples, ...)`, or pytrees of them.
            Or a stream: a function that takes the epoch, from 0, and gives such batches.
        loss: A function `loss(outputs, y)` that gives `(batch, ...)` values or a scalar, whose mean
            is minimised. It is also passed any of `x`, `mask`, `params`, `state`, `step` and `key`
            that it names as a parameter with no default. Masked positions are left out.
            `jn.kernels.linear_cross_entropy` is fused with the model's head, and stores no logits.
        optimizer: An optax optimiser.
        key: The PRNG key for the initial parameters, the order of the examples, and dropout.
        epochs: Passes over the data. By default one, or as many as `max_steps` takes.
        batch_size: Examples in a batch, over all devices; an epoch's last batch may have fewer.
            A stream makes its own batches.
        accumulate: Batches in a step, which equals that of one batch of them all. An epoch's last
            step may have fewer.
        max_steps: How many steps to take, or with `epochs`, the most.
        params: Start from these, which are left untouched, instead of `model.init`. Float64 ones
            train in float64.
        state: Start from this state instead of `model.init_state()`.
        opt_state: Start from this optimiser state instead of `optimizer.init`.
        start: An earlier result, to go on from its last step for `epochs` more.
        trainable: Patterns over the paths of arrays, such as `"4/*"`. The others are frozen,
            and so are their layers' statistics. By default the adapters, if the model has any, and
            otherwise all. The scales of int8 weights train only if a pattern names them.
        weights: How much each example counts in the loss and metrics: an array `(examples,)` or
            `(examples, time)`, or a function from a batch's `y` to one. The objective is the
            weighted mean over all the data.
        ema: The decay of a moving average of the arrays, which is then validated and returned.
        sparse: Where the model begins with an embedding, update only the rows that a batch reads.
            The others then get no momentum or weight decay in that step. Off by default.
        precision: That of the model's matrix products and convolutions, forward and backward, as
            for `Predictor`. With `"bfloat16"`, all else stays float32. By default it is JAX's.
        callbacks: Functions that get each record of the history, and `params` and `state` if they
            name them. One may return a dict of numbers to add to the record, or True to stop.
        progress: Show progress on standard error, or in the notebook.
        validation: Like `data`, scored after each epoch and the last step. The best is returned.
        metrics: `{name: f(outputs, y)}`, each giving `(batch, ...)` values. By default
            `accuracy`, where `y` holds integers and the outputs have one more axis.
        validation_metrics: `{name: f(outputs, y)}`, each giving one number for the whole validation
            set, in NumPy. Masked positions, and whatever has weight 0, are left out.
        validate_every: Validate after every so many steps, and not after each epoch.
        patience: Stop after this many validations without a better score.
        monitor: The validation score that picks the best step: `"loss"`, the name of a metric to
            raise, or `"-name"` for one to lower. By default it is `"accuracy"` if there is one,
            and otherwise `"loss"`.
        learning_rate: The number or schedule that `optimizer` uses, to show and to record.
        folder: Where to write `checkpoint.safetensors` and `metrics.jsonl`. Ctrl-C and SIGTERM
            then save before they raise `KeyboardInterrupt`.
        resume: Go on from the checkpoint in `folder`, if there is one. `epochs` and `max_steps`
            may have grown.
        checkpoint_seconds: The time between checkpoints. A run that ends sooner writes none.
        settings: Further settings of your own, as JSON, that a resumed run must match.
        devices: The devices that share each batch. By default, all devices of all processes.
        mesh: In place of `devices`, a mesh from `jax.make_mesh`. Its axis `"data"` splits batches.
        sharding: How to split the parameters, the optimiser's state and the averages: `"fsdp"`,
            `"tensor"`, a dict from patterns of paths to `jax.P(...)`, or a list of those. By
            default they stay as `params` are split. They come back split.
    """
    check_counts(epochs=epochs, batch_size=batch_size, max_steps=max_steps, patience=patience)
    check_counts(validate_every=validate_every)
    origin = _origin(start, params, state, opt_state)
    check_arrays(params=params, state=state, opt_state=opt_state)
    layout = _layout_options(origin.params, mesh, sharding, devices)
    with without_mesh():
        key = to_host(key) if is_on_mesh(key) else key
    # A resumed run keeps the settings that it began with.
    resolved = (saved_fingerprint(folder) if resume and folder is not None else {}) or {
        "sparse": False,
        "float64": has_float64(origin.params),
        "full_batches": _has_batch_norm(model, origin.state),
    }
    float64, full_batches = resolved["float64"], resolved["full_batches"]
    if float64:
        origin = origin._replace(state=astype(origin.state or model.init_state(), np.float64))

    array = None if callable(weights) or callable(data) else weights
    options: Any = {"metrics": metrics, "trainable": trainable, "ema": ema, "precision": precision}
    options |= {"accumulate": accumulate, **layout}
    options["weights"] = weights if array is None else None
    config = FitConfig(
        trainer=Trainer(model, loss=loss, optimizer=optimizer, **options),
        data=Stream("data", data, origin.epoch, full_batches)
        if callable(data)
        else Shuffled(as_examples("data", data, array), batch_size, key, full_batches),
        validation=_held_out(validation, batch_size),
        learning_rate=learning_rate,
        key=key,
        epochs=epochs or (None if max_steps else 1),
        batch_size=batch_size,
        max_steps=max_steps,
        patience=patience,
        monitor=monitor,
        validate_every=validate_every,
        validation_metrics=validation_metrics or {},
        start=origin,
        sparse=resolved["sparse"] if sparse is None else sparse,
        full_batches=full_batches,
        float64=float64,
        settings=settings or {},
    )
    listeners = [callbacks] if callable(callbacks) else list(callbacks)
    return run_loop(config, folder, resume, progress, listeners, checkpoint_seconds, devices)


def _layout_options(params: Any, mesh: Any, sharding: Any, devices: Any) -> dict[str, Any]:
    """The trainer's `mesh` and `sharding`. Parameters that come sharded stay as they are."""
    if mesh is not None and devices is not None:
        raise InputError("devices: the mesh has its own; give one of the two")
    own_mesh, own = existing_layout(params, devices)
    if devices is not None and own_mesh is None:
        mesh = default_mesh(sharding, choose_devices(devices, local=False)) if sharding else None
        return {"mesh": mesh, "sharding": sharding}
    mesh = mesh or own_mesh or current_mesh()
    is_kept = sharding is None and own_mesh is not None and {*own_mesh.shape} <= {*mesh.shape}
    return {"mesh": mesh, "sharding": own if is_kept else sharding}


def _origin(result: Result | Start | None, *arrays: Any) -> Start:
    if result is None:
        return Start(*arrays)
    if isinstance(result, Start):
        return result
    if not isinstance(result, Result):
        raise TypeError(f"start: expected what fit returned, got {type(result).__name__}")
    if any(tree is not None for tree in arrays):
        raise InputError("start has params, state and opt_state of its own; leave those out")
    last: TrainState = result.last
    arrays = last.params, last.state, last.opt_state, last.average
    return Start(*arrays, result.history, weighing=last.weighing, divisor=last.divisor)


def _has_batch_norm(model: Layer, state: State | None) -> bool:
    """Whether the model has a batch norm, whose statistics a short last batch would make noisy.

    It looks for a running variance in the state, which also finds one inside a user's layer.
    """
    state = jax.eval_shape(model.init_state) if state is None else state
    names = (name_of(path[-1:]) for path, _ in jax.tree.leaves_with_path(state))
    return not {"variance", "var"}.isdisjoint(names)  # our name, and Flax's


def _held_out(data: Any, batch_size: int) -> Shuffled | Stream | None:
    if callable(data):
        return Stream("validation", data, 0)
    return None if data is None else Shuffled(as_examples("validation", data), batch_size, None)
