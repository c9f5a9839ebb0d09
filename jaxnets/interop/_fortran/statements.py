"""Translates a dense network into the Fortran statements that run it on a block of `n` rows.

Each row is a column of a Fortran array. The statements serve both precisions: `wp` is their kind,
and `{k}` stands for its suffix in the name of a weight or a procedure.
"""

import dataclasses
import itertools

import numpy as np

from jaxnets.interop._fortran.parts import Part
from jaxnets.layers._activation import Activation
from jaxnets.layers._containers import Lambda, Residual
from jaxnets.layers._dense import Bias, Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import BatchNorm, LayerNorm, RMSNorm
from jaxnets.layers._scaling import Standardize
from jaxnets_kernels._activations import slope_of

# Fortran has no log1p or expm1, and its max and min may drop a NaN. No exponential here
# can overflow, since simulations often trap that.
_NEGATIVE = "merge(V, 0.0_wp, V < 0)"
_SOFTPLUS = "(merge(0.0_wp, V, V < 0) + 2*atanh(exp(-abs(V))/(2 + exp(-abs(V)))))"
_EXPM1 = f"2*tanh({_NEGATIVE}/2)/(1 - tanh({_NEGATIVE}/2))"
_LOGISTIC = f"exp({_NEGATIVE})/(1 + exp(-abs(V)))"
_ACTIVATIONS = {  # the values that a row `V` takes in turn
    "linear": [],
    "relu": ["merge(0.0_wp, V, V < 0)"],
    "leaky_relu": ["V*merge(SLOPE, 1.0_wp, V < 0)"],
    "gelu": ["V/2*erfc(-V*sqrt(0.5_wp))"],
    "gelu_tanh": ["V/2*(1 + tanh(0.7978845608028654_wp*(V + 0.044715_wp*min(V*V, 1.0e3_wp)*V)))"],
    "silu": [f"V*{_LOGISTIC}"],
    "elu": [f"merge({_EXPM1}, V, V < 0)"],
    "selu": [f"1.0507009873554805_wp*merge(1.6732632423543772_wp*{_EXPM1}, V, V < 0)"],
    "softplus": [_SOFTPLUS],
    "mish": [f"V*tanh{_SOFTPLUS}"],
    "sigmoid": [_LOGISTIC],
    "hard_sigmoid": ["(SLOPE)*V + 0.5_wp", "merge(0.0_wp, V, V < 0)", "merge(1.0_wp, V, V > 1)"],
    "tanh": ["tanh(V)"],
    "softsign": ["V/(1 + abs(V))"],
    "gaussian": ["exp(-V*V)"],
    "step": ["merge(1.0_wp, merge(0.0_wp, V, V <= 0), V > 0)"],
    "softmax": ["exp(V - maxval(V))", "V/sum(V)"],
    "log_softmax": ["V - maxval(V)", "V - log(sum(exp(V)))"],
}
_COVERED = "Dense, Activation, Standardize, BatchNorm, LayerNorm, RMSNorm, Dropout and Residual"


@dataclasses.dataclass
class Program:
    """The statements so far.

    Attributes:
        widths: Of the input `x`, and of the work arrays `h1`, `h2`, ...
        weights: The constants `w1`, `w2`, ..., flat, each with the layer that it is of.
        steps: Each statement, and whether it is for row `j` alone.
        kept: The arrays that must not be overwritten: `x`, and what a residual will add.
    """

    widths: dict[str, int]
    weights: dict[str, tuple[np.ndarray, Part]] = dataclasses.field(default_factory=dict)
    steps: list[tuple[str, bool]] = dataclasses.field(default_factory=list)
    kept: list[str] = dataclasses.field(default_factory=lambda: ["x"])

    def lines(self) -> list[str]:
        """Neighbouring steps on a row share one loop, in which the row stays in cache."""
        lines = []
        for by_row, steps in itertools.groupby(self.steps, lambda step: step[1]):
            own = [f"{'  ' * by_row}{statement}" for statement, _ in steps]
            lines += ["do j = 1, n", *own, "end do"] if by_row else own
        return lines

    def run(self, whole: Part, value: str) -> str:
        """Adds the layer's statements. `value` names its input, and the result its output."""
        for part in whole.in_turn():
            part.check_follows(self.widths[value])
            if type(part.layer) is Dense:
                value = self._dense(part, value)
            elif type(part.layer) is Residual:
                value = self._residual(part, value)
            else:
                value = self.assign(value, self._formulas(part, self.widths[value]))
        return value

    def assign(self, value: str, formulas: list[str]) -> str:
        for formula in formulas:
            target = self._spare(self.widths[value]) if value in self.kept else value
            self.steps.append((f"{target}(:, j) = {formula.replace('V', f'{value}(:, j)')}", True))
            value = target
        return value

    def _spare(self, width: int, *busy: str) -> str:
        """A work array. Using one again keeps a deep network in cache."""
        free = (n for n, w in self.widths.items() if w == width and n not in (*self.kept, *busy))
        self.widths[name := next(free, f"h{len(self.widths)}")] = width
        return name

    def _constants(self, part: Part, *arrays: np.ndarray) -> list[str]:
        names = [f"w{len(self.weights) + i}" for i in range(1, len(arrays) + 1)]
        self.weights |= {name: (a.ravel(), part) for name, a in zip(names, arrays, strict=True)}
        return [f"{name}{{k}}" for name in names]

    def _dense(self, part: Part, value: str) -> str:
        inputs, outputs = part.layer.inputs, part.layer.outputs
        shapes = {"weight": (inputs, outputs)} | ({"bias": (outputs,)} if part.layer.bias else {})
        weight, *bias = part.arrays("params", **shapes)
        # (inputs, outputs) in C's order is (outputs, inputs) in Fortran's.
        names = self._constants(part, weight, *(bias or [np.zeros(outputs)]))
        arguments = ", ".join([*names, value, target := self._spare(outputs, value)])
        self.steps.append((f"call apply_dense{{k}}({outputs}, {inputs}, n, {arguments})", False))
        return target

    def _residual(self, part: Part, skipped: str) -> str:
        children, value = part.children(), skipped
        shortcut = children.pop("shortcut") if part.layer.shortcut is not None else None
        self.kept.append(skipped)
        for child in children.values():
            value = self.run(child, value)
        if shortcut:
            self.kept[-1] = value
            skipped = self.run(shortcut, skipped)
        if self.widths[value] != self.widths[skipped]:
            part.refuse(f"it adds {self.widths[value]} outputs to {self.widths[skipped]}")
        self.kept[-1] = skipped
        value = self.assign(value, [f"V + {skipped}(:, j)"])
        self.kept.pop()
        return value

    def _formulas(self, part: Part, width: int) -> list[str]:
        """For a layer that works on one row at a time."""
        layer, kind, row = part.layer, type(part.layer), (width,)
        if kind is Dropout:
            return []
        if kind is Lambda and (steps := layer._steps(part.params, part.state)):
            return _ACTIVATIONS[steps[0].name]
        if kind is Activation:
            slope = f"{slope_of(layer.name, layer.slope)!r}_wp"
            return [formula.replace("SLOPE", slope) for formula in _ACTIVATIONS[layer.name]]
        if kind is Bias:
            return ["V + {}".format(*self._constants(part, *part.arrays("params", bias=row)))]
        if kind is Standardize:
            arrays = self._constants(part, *part.arrays("state", offset=row, scale=row))
            return [("V*{1} + {0}" if layer.inverse else "(V - {0})/{1}").format(*arrays)]
        if kind is BatchNorm:
            scale, bias = part.arrays("params", scale=row, bias=row)
            mean, variance = part.arrays("state", mean=row, variance=row)
            factor = scale / np.sqrt(variance + layer.eps)
            return ["(V - {})*{} + {}".format(*self._constants(part, mean, factor, bias))]
        if kind not in (LayerNorm, RMSNorm):
            part.refuse(f"the module has only {_COVERED}")
        shapes = {"scale": row} | ({"bias": row} if kind is LayerNorm and layer.bias else {})
        affine = " + ".join(self._constants(part, *part.arrays("params", **shapes)))
        # The second mean is what the first lost to rounding.
        centring = [f"V - sum(V)/{width}"] * 2 * (kind is LayerNorm)
        return [*centring, f"V/sqrt(sum(V*V)/{width} + {float(layer.eps)!r}_wp)*{affine}"]
