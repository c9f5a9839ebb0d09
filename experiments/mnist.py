"""Trains a small convolutional network on MNIST, tests it, and can put it in a web page."""

if __name__ == "__main__":
    import experiments.startup  # noqa: F401 - Ctrl-C during the imports below gives no traceback

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

import jaxnets as jn
from experiments.distortion import Distortion, with_flagged_ones
from experiments.web import page
from jaxnets import cli
from jaxnets.training import schedules

EPOCHS, BATCH_SIZE, PEAK_RATE, WEIGHT_DECAY = 5, 100, 5e-3, 0.05
SETTINGS = {"flagged_ones": 0.4, "label_smoothing": 0.05}


def normalized(features: int, *layers: jn.Layer) -> jn.Layer:
    return jn.Sequential(*layers, jn.BatchNorm(features), jn.Activation("relu"))


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> jn.Layer:
    return jn.Conv2D(inputs, outputs, size, stride=stride, padding="valid", bias=False)


# It shrinks the image at once, because convolutions at full size would take most of the time.
NETWORK = jn.Sequential(
    jn.Standardize(1),
    normalized(32, conv(1, 32, 6, stride=2)),  # 12 x 12
    normalized(48, conv(32, 48, 3), jn.MaxPool2D(2)),  # 5 x 5
    normalized(64, conv(48, 64, 3)),  # 3 x 3
    normalized(128, jn.Flatten(3), jn.Dense(3 * 3 * 64, 128, bias=False)),
    jn.Dense(128, 10),
)


def train(
    data: Any, validation: Any, *, seed: int, epochs: int, batch_size: int, **options: Any
) -> tuple[jn.Checkpoint, list[Any]]:
    steps = epochs * math.ceil(len(data.labels) / batch_size)
    steps = min(steps, options["max_steps"] or steps)
    rate = schedules.warmup_cosine(PEAK_RATE, steps, warmup_steps=steps // 10)
    scaling = {"offset": np.array([data.images.mean()]), "scale": np.array([data.images.std()])}
    # A resumed run keeps the settings that it began with. A checkpoint may have none of them.
    is_resumed = options.get("resume") and options.get("folder")
    earlier = jn.training.saved_settings(options["folder"]) if is_resumed else None
    settings = SETTINGS if earlier is None else earlier
    images = with_flagged_ones(data.images, data.labels, settings.get("flagged_ones", 0), seed)
    smoothing = settings.get("label_smoothing", 0)
    result = jn.fit(
        jn.Sequential(Distortion(), NETWORK),
        (images, data.labels),
        loss=functools.partial(jn.kernels.cross_entropy, label_smoothing=smoothing),
        optimizer=optax.adamw(rate, weight_decay=WEIGHT_DECAY),
        learning_rate=rate,
        key=jax.random.key(seed),
        state={"1": NETWORK.init_state() | {"0": scaling}},
        epochs=epochs,
        batch_size=batch_size,
        validation=validation,
        monitor="loss" if validation else None,
        settings=settings,
        **options,
    )
    # Without the distortion, the model has only built-in layers and `jn.load` needs no import.
    return jn.Checkpoint(NETWORK, result.params["1"], result.state["1"]), result.history


@cli.command
def main(arguments: Sequence[str] | None = None) -> None:
    parser = cli.images.parser("python -m experiments.mnist", __doc__, EPOCHS, BATCH_SIZE)
    page.add_options(parser)
    given = parser.parse_args(arguments)
    options = cli.images.options(given, "mnist", keep_memory=True)
    page.check(given, options["folder"])
    if scores := cli.images.run(train, jn.datasets.mnist(given.data), options):
        if given.web:
            page.write(options["folder"], given.web, given.runtime)
        cli.images.report(scores, options["folder"])
        page.report(options["folder"], given.web)


if __name__ == "__main__":
    main()
