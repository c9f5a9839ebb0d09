"""Each model's training and prediction step, as the product builds them, with abstract arrays.

`python -m tests.kernels.pallas.models CARDS NAME...` compiles them for that many H100s, and prints
what each program calls, as JSON. It needs the CUDA plugin.
"""

import functools
import json
import re
import sys
from unittest import mock

import jax
import numpy as np
import optax

import jaxnets as jn
from experiments import language_model, mnist
from experiments.bench import cuda_compile
from jaxnets.datasets._dataset import Images
from jaxnets.text._batching import unpadded
from jaxnets.text._recipes import bag_step, networks
from jaxnets.training import _loop
from jaxnets.training._sparse import Selector
from tests.support import SAMPLE, cached


def _texts(model, needs=None, **options):
    if needs:
        cached(needs)
    texts, labels = jn.datasets.ag_news(SAMPLE).train
    jn.text.Classifier.fit([text * 4 for text in texts], labels, model, batch_size=32, **options)


def _digits():
    data = Images(np.zeros((200, 28, 28, 1), np.float32), np.arange(200, dtype=np.int32) % 10)
    mnist.train(data, None, seed=0, epochs=1, batch_size=100, max_steps=None)


def _dense():
    data = np.zeros((1024, 18), np.float32), np.zeros(1024, np.int32)
    options = {"optimizer": optax.adam(1e-3), "key": jax.random.key(0), "batch_size": 1024}
    jn.fit(jn.MLP([18, 64, 1024]), data, loss=jn.kernels.cross_entropy, **options)


def _language(**precision):
    ids, loss = np.zeros((32, 64), np.int32), jn.kernels.linear_cross_entropy
    options = {"optimizer": optax.adam(1e-3), "key": jax.random.key(0)}
    jn.fit(language_model.MODEL, (ids, ids), loss=loss, **options, **precision)


TRAININGS = {
    "bag": functools.partial(_texts, "bag"),
    "transformer": functools.partial(_texts, "transformer"),
    "transformer-bfloat16": functools.partial(_texts, "transformer", dtype="bfloat16"),
    "lstm": functools.partial(_texts, "lstm"),
    "burn": functools.partial(_texts, "transformer", networks.BURN_TOKENS, preset="burn"),
    "bert": functools.partial(_texts, "bert", networks.PRETRAINED),
    "mnist": _digits,
    "dense": _dense,
    "language": _language,
    "language-bfloat16": functools.partial(_language, precision="bfloat16"),
}


class Planned(Exception):
    pass


def _plan_of(name):
    """What the model's own training would run; it is stopped before its first step."""

    def stop(folder, seconds, plan, placement):
        raise Planned(plan)

    try:
        as_on_a_card = mock.patch.object(unpadded, "supports_sequence_packing", return_value=False)
        no_fused_step = mock.patch.object(bag_step, "runs_native_kernels", return_value=False)
        no_head = mock.patch.object(
            networks, "_with_frozen_head", lambda _, first, *__: (first, None)
        )
        with as_on_a_card, no_fused_step, no_head, mock.patch.object(_loop, "Checkpointer", stop):
            TRAININGS[name]()
    except Planned as planned:
        return planned.args[0]


def steps(name):
    """For training and for prediction: a function, what every device holds, and the batch."""
    plan = _plan_of(name)
    state, model = jax.eval_shape(plan.begin, plan.key, *plan.start[:4]), plan.trainer._model
    batch = plan.data.first()

    def train(shared, batch):
        return plan.trainer._step(shared[0], batch, *shared[1:])

    def predict(shared, batch):
        with jax.default_matmul_precision("float32"):
            return model.apply(shared[0], batch.x, mask=batch.mask, state=shared[1])

    return {
        "train": (train, (state, Selector(model)(batch) if plan.sparse else [], plan.key), batch),
        "predict": (predict, (state.params, state.state), batch),
    }


def compile_for_cards(cards, names):
    found = {}
    with cuda_compile.compiling_for("sm_90", cards) as whole:
        rows = jax.NamedSharding(whole.mesh, jax.P("card"))

        def placed(tree, sharding):
            return jax.tree.map(
                lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree
            )

        for name in names:
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                programs = OPS[name] if name in OPS else steps(name)
            for kind, (function, shared, batch) in programs.items():
                lowered = jax.jit(function).lower(placed(shared, whole), placed(batch, rows))
                text = lowered.compile().as_text()
                found[f"{name} {kind}"] = {
                    "kernels": text.count('custom_call_target="mosaic_gpu'),
                    "collectives": sorted(set(re.findall(r" (all-[a-z]+)[\w-]*\(", text))),
                }
    return found


def _on_rows(function):
    return lambda shared, x: function(x), (), jax.ShapeDtypeStruct((4096, 1000), "float32")


def _loss(x):
    return jn.kernels.cross_entropy(x, x[:, 0].astype(int)).sum()


OPS = {
    "ops": {
        "softmax": _on_rows(lambda x: jn.kernels.softmax(x, where=x > 0)),
        "column sum": _on_rows(lambda x: jn.kernels.sum(x, 0, backend="pallas")),
        "cross-entropy": _on_rows(jax.grad(_loss)),
    }
}

if __name__ == "__main__":
    print(json.dumps(compile_for_cards(int(sys.argv[1]), sys.argv[2:])))
