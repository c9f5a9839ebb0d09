"""Makes the ops of one kind of attention: forward, backward, and those that join the two.

For the backward pass, the forward op saves its output and two numbers for each query of each head:
`top`, the largest logit, and `total`, the sum of `exp(logit - top)`. From those a kernel recomputes
any weight as `exp(logit - top) / total`.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxnets_kernels import native
from jaxnets_kernels._backends import Implementation, Rule, always
from jaxnets_kernels._maths import keep, peak, sum_to, total, typed, widen
from jaxnets_kernels.ops.factors import Factors
from jaxnets_kernels.ops.op import Op, same_shape, with_others_fixed
from jaxnets_kernels.ops.sharding import Shard
from jaxnets_kernels.precision import rounds

Learned = tuple[int, ...]
_MOST_OPERANDS = 12


class AttentionOps:
    """Ops on `(query, key, value, *others)`, where the others say which keys each query sees.

    The last of the others differ by head, and the setting `form` is their tree, if there are any.
    The ops for derivatives list any of those that have one in the setting `learned`, by number.

    Args:
        name: That of the forward op and its C++ kernel.
        reference: `(*operands, saving, **settings)` gives a list of the output and, with `saving`,
            `top` and `total`, each `(..., heads, time)`.
        for_kernel: `(*operands, **settings)` gives the kernel's operands after the value, with
            None for any that is left out, and its attributes.
        of_heads: `(others, first, query, key)` gives the operands after the value as a shard needs
            them, if its heads begin at number `first`.
        why_unsupported: Why the kernels cannot take `(*operands, **settings)`; None if they can.
        on_cuda: Implementations of the ops `"forward"`, `"saving"` and `"backward"`.
        biases: `(*operands, **settings)` gives the number of each operand after the value whose
            gradient the kernel can write, or None for one that is left out.
        is_backward_faster: Whether the kernel beats plain JAX on `(*operands, **settings)`.
        blocks: `(*operands, room, **settings)` gives the call as `Blocks`, or None to leave it.
    """

    def __init__(
        self,
        name: str,
        reference: Rule,
        for_kernel: Rule,
        of_heads: Rule = lambda others, *given: others,
        why_unsupported: Rule = native.why_unsupported,
        on_cuda: Mapping[str, Implementation] | None = None,
        biases: Rule = lambda *operands, **settings: (),
        is_backward_faster: Rule = always,
        blocks: Rule = lambda *operands, **settings: None,
    ) -> None:
        self._biases = biases
        self._name, self._reference, self._for_kernel = name, reference, for_kernel

        def define(part: str, plain: Rule, in_cpp: Rule, first: int = 0, **options: Any) -> Op:
            """The operand number `first` is the query."""

            def why_not(*types: Any, learned: Learned = (), **settings: Any) -> Any:
                if not {*learned} <= {*biases(*types[first:], **settings)}:
                    return "it has no gradient for such a bias"
                return why_unsupported(*types[first:], **settings)

            def is_faster(*types: Any, **settings: Any) -> bool:
                return not first or is_backward_faster(*types[first:], **settings)

            def on_shard(shard: Shard, *arrays: Array, heads: int, **settings: Any) -> Any:
                names = shard.split.get("k", ()) + shard.split.get("g", ())
                ahead, others = arrays[: first + 3], arrays[first + 3 :]
                if names:
                    heads //= lax.axis_size(names)
                    others = of_heads(others, lax.axis_index(names) * heads, *ahead[first:][:2])
                return shard.kernel(*ahead, *others, heads=heads, **settings)

            def in_blocks(*arrays: Array, room: int, **settings: Any) -> Any:
                if not (call := blocks(*arrays[first:], room=room, **settings)):
                    return plain(*arrays, **settings)
                if part != "backward":
                    return call.forward()[: 1 if part == "forward" else 3]
                pairs = zip(
                    call.backward(*arrays[:first]),
                    _gradients_like(*arrays, **settings),
                    strict=True,
                )
                return [gradient.reshape(operand.shape) for gradient, operand in pairs]

            options |= {"factors": functools.partial(_factors, part, first), "on_shard": on_shard}
            options |= {"in_blocks": in_blocks}
            kernels = [Implementation(native.BACKEND, in_cpp, why_not, is_faster)]
            kernels += [on_cuda[part]] if on_cuda else []
            full_name = name if part == "forward" else f"{name}_{part}"
            others = functools.partial(_broadcasts, first)
            return Op(full_name, plain, kernels, broadcasts=others, core_ndim=2, **options)

        self.forward = define(
            "forward", self._forward, self._native_forward, result_shapes=same_shape
        )
        self.saving = define("saving", self._saving, self._native_saving)
        self.backward = define(
            "backward",
            self._pull_back,
            self._native_backward,
            first=4,
            merge=total,
            results_like=_gradients_like,
        )
        self._tangent_op = Op(
            f"{name}_tangent",
            self._tangent,
            broadcasts=lambda learned=(), **settings: _broadcasts(6 + len(learned), learned),
            core_ndim=2,
            result_shapes=same_shape,
        )
        self.forward.define_jvp(self._jvp, symbolic_zeros=True)
        self._tangent_op.define_transpose(self._transpose)

    def _forward(self, *operands: Array, **settings: Any) -> Any:
        return self._reference(*operands, saving=False, **settings)[0]

    def _saving(self, *operands: Array, **settings: Any) -> Any:
        return self._reference(*operands, saving=True, **settings)

    def _of_floats(self, operands: Any, learned: Learned, settings: Any) -> tuple[Rule, Any]:
        """Returns the reference as a function of the operands that have derivatives, and those.

        The reference's derivatives recompute the weights instead of using the saved statistics, so
        that they can be differentiated again.
        """
        floats, function = [0, 1, 2, *learned], functools.partial(self._forward, **settings)
        return with_others_fixed(function, operands, floats), tuple(operands[i] for i in floats)

    def _tangent(self, *arrays: Array, learned: Learned = (), **settings: Any) -> Any:
        """Takes the tangents, the three saved arrays, and the operands."""
        tangents, operands = arrays[: 3 + len(learned)], arrays[6 + len(learned) :]
        return jax.jvp(*self._of_floats(operands, learned, settings), tangents)[1]

    def _pull_back(self, g: Array, *arrays: Array, learned: Learned = (), **settings: Any) -> Any:
        """Takes the output's gradient, the three saved arrays, and the operands."""
        function, floats = self._of_floats(arrays[3:], learned, settings)
        return jax.vjp(function, *floats)[1](g)

    def _jvp(self, tangents: Any, *operands: Array, **params: Any) -> Any:
        floats = (
            i for i, a in enumerate(operands) if i > 2 and jnp.issubdtype(a.dtype, jnp.floating)
        )
        learned = tuple(i for i in floats if type(tangents[i]) is not ad.Zero)
        saved = self.saving(*operands, **params)
        own = (ad.instantiate_zeros(tangents[i]) for i in (0, 1, 2, *learned))
        params |= {"learned": learned} if learned else {}
        return saved[0], self._tangent_op(*own, *saved, *operands, **params)

    def _transpose(self, g: Array, *operands: Any, **params: Any) -> Any:
        return self.backward(g, *operands[3 + len(params.get("learned", ())) :], **params)

    def _native_forward(self, *operands: Array, **settings: Any) -> Array:
        return self._native_saving(*operands, saves=False, **settings)[0]

    def _native_saving(self, *operands: Array, saves: bool = True, **settings: Any) -> list[Array]:
        query = operands[0]
        stat = typed((*query.shape[:-2], settings["heads"], query.shape[-2]))
        return self._call(self._name, [query, stat, stat], operands, (), settings, saves=saves)

    def _native_backward(self, *arrays: Array, learned: Learned = (), **settings: Any) -> Any:
        """The kernel gives a bias's gradient for every row and head, which are then summed."""
        saved, operands = arrays[:4], arrays[4:]
        numbers, batch = self._biases(*operands, **settings), operands[0].shape[:-2]
        widths = (operands[i].shape[-1] if i in learned else 0 for i in numbers)
        results = [*operands[:3], *(typed((*batch, settings["heads"], n)) for n in widths)]
        found = self._call(f"{self._name}_backward", results, operands, saved, settings)
        biases = ((operands[i], found[3 + numbers.index(i)]) for i in learned)
        return found[:3] + [sum_to(own, a.shape).astype(a.dtype) for a, own in biases]

    def _call(
        self, name: str, results: Any, operands: Any, saved: Any, settings: Any, **more: Any
    ) -> Any:
        if not operands[1].size:
            return [jnp.zeros(result.shape, result.dtype) for result in results]
        others, numbers = self._for_kernel(*operands, **settings)
        three, others = operands[:3], jax.tree.map(widen, others)
        if any(a.dtype != jnp.bfloat16 for a in three):  # the kernel takes one dtype for them all
            three, saved = jax.tree.map(widen, (three, saved))
        arrays = [native.in_rows(a, operands[0]) for a in (*three, *others, *saved)]
        types = [typed((len(arrays[0]), *result.shape[-2:])) for result in results]
        found = native.call(name, arrays, types, rounds=rounds(three[0]), **numbers, **more)
        return [y.reshape(r.shape).astype(r.dtype) for y, r in zip(found, results, strict=True)]


def _factors(part: str, first: int, *types: Any, heads: int, **settings: Any) -> Factors:
    """Each of `k` heads of keys and values serves a group of `g` heads of queries."""
    (query, key, _, *others), of_query, of_key, of_head = types[first:], "_ kg_", "_ k_", "kg _"
    three, saved = [of_query, of_key, of_key], [of_query, of_head, of_head]
    by_head = settings["form"].num_leaves if "form" in settings else 0
    rest = ["_ _"] * (len(others) - by_head) + [of_head] * by_head
    gradients = three + [of_head] * len(settings.get("learned", ()))
    results = {"forward": [of_query], "saving": saved, "backward": gradients}[part]
    shared = key.shape[-1] * heads // query.shape[-1]
    sizes = {"k": shared, "g": heads // shared}
    return Factors([of_query, *saved][:first] + three + rest, results, sizes)


def _broadcasts(first: int, learned: Learned = (), **settings: Any) -> set[int]:
    """The operands that a batch may share, if the query is number `first`. None has a gradient."""
    return {first + i for i in range(3, _MOST_OPERANDS) if i not in learned}


def _gradients_like(*arrays: Array, learned: Learned = (), **settings: Any) -> list[Array]:
    return [arrays[4 + i] for i in (0, 1, 2, *learned)]


def by_head(x: Array, heads: int, size: int) -> Array:
    """Reshapes to `(..., steps, heads, size)`, repeating key or value heads that are shared."""
    own = x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
    if own.shape[-2] == heads:
        return own
    repeated = jnp.broadcast_to(own[..., None, :], (*own.shape[:-1], heads // own.shape[-2], size))
    return repeated.reshape(*x.shape[:-1], heads, size)


def statistics(logits: Array, where: Array | None = None, quiet: bool = False) -> list[Array]:
    """Returns `top` and `total`, each `(..., heads, time)`. No derivative is taken through them."""
    logits, axes = keep(lax.stop_gradient(logits), where, -jnp.inf), (logits.ndim - 1,)
    top = jnp.maximum(peak(logits, axes), 0 if quiet else jnp.finfo(logits.dtype).min)
    sums = total(jnp.exp(logits - top), axes) + (jnp.exp(-top) if quiet else 0)
    return [top.squeeze(-1), sums.squeeze(-1)]
