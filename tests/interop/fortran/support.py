"""Small networks in each format, and what they compute, written from the formats' descriptions."""

import itertools

import h5py
import jax
import numpy as np
import pytest

import jaxnets as jn
from jaxnets._errors import InputError
from tests.support import real_data

FUNCTIONS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "gaussian": lambda x: np.exp(-(x**2)),
    "step": lambda x: 1.0 * (x > 0),
    "softsign": lambda x: x / (1 + abs(x)),
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
}
SIZES = (3, 4, 2)
_random = np.random.default_rng(0)
# Eighths are exact in float32 and in three decimals.
X = _random.integers(-24, 24, (9, 3)) / 8
BIASES = [_random.integers(-15, 15, size) / 8 for size in SIZES[1:]]
WEIGHTS = [_random.integers(-15, 15, (n, m)) / 8 for m, n in itertools.pairwise(SIZES)]
NORM = [[1, 2, 3, 4], [0.5, -1, 2, 0.25], [0, 1, -1, 0.5], [1, 0.125, 0, 4]]


def records(arrays, form="{:g} ".format):
    return "".join("".join(map(form, np.ravel(array).tolist())) + "\n" for array in arrays)


def fkb(first="leakyrelu 0.25", **options):
    head = f"7\ninput 3\ndense 4\n{first}\nbatchnormalization 0\ndropout 0.5\ndense 2\ntanh 0\n"
    return f"{head}0.01\n{records([*BIASES, *WEIGHTS, *NORM], **options)}"


def neural_fortran(first="relu"):
    return f"3\n3 4 2\n1 gaussian\n2 {first}\n3 tanh\n{records([*BIASES, *WEIGHTS])}"


def rrtmgp(first="softsign"):
    return f"3\n3 4 2\n{records([*BIASES, *WEIGHTS])}{first}\ntanh\n"


def two_layers(x, first):
    return np.tanh(FUNCTIONS[first](x @ WEIGHTS[0].T + BIASES[0]) @ WEIGHTS[1].T + BIASES[1])


def run_fkb(text, x):
    """As FKB does, from a file with one record on each line."""
    count, *lines = (line.split() for line in text.splitlines())
    entries, arrays = lines[: int(count[0])], [np.float64(a) for a in lines[int(count[0]) + 1 :]]
    dense = sum(name == "dense" for name, _ in entries)
    biases, weights, norms = arrays[:dense], arrays[dense : 2 * dense], arrays[2 * dense :]
    assert (entries[0][0], float(entries[0][1])) == ("input", x.shape[1])
    for (name, value), (after, alpha) in itertools.pairwise([*entries, ("", 0)]):
        if name == "dense":
            x = x @ weights.pop(0).reshape(int(float(value)), x.shape[1]).T + biases.pop(0)
            x = np.maximum(float(alpha) * x, x) if after == "leakyrelu" else FUNCTIONS[after](x)
        elif name == "batchnormalization":
            beta, gamma, mean, variance, *norms = norms
            x = (x - mean) / np.sqrt(variance + 1e-3) * gamma + beta
    assert not norms
    return x


def run(checkpoint, x=X):
    model, params, state = checkpoint
    return np.asarray(jax.jit(model.apply)(params, np.float32(x), state=state))


def load(folder, content, **options):
    path = folder / "model.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return jn.interop.load_fortran(path, **options)


def refusal(folder, content):
    with pytest.raises(InputError) as caught:
        load(folder, content)
    assert str(caught.value).startswith(str(folder / "model.txt"))
    return str(caught.value)


def assert_same(actual, expected):
    assert actual.model == expected.model
    jax.tree.map(np.testing.assert_array_equal, tuple(actual)[1:], tuple(expected)[1:])


def real_file(name):
    return real_data(name, "JAXNETS_TEST_MODELS")


def write_netcdf(path, **changes):
    """A change of None removes the variable."""

    def characters(*names):
        return np.array([list(name.ljust(32)) for name in names], "S1")

    variables = {
        "nn_activation_char": characters("hard_sigmoid", "TANH"),
        "nn_inputs_char": characters("tlay", "play", "h2o"),
        "nn_input_coeffs_min": np.float32([-3, -2, 1]),
        "nn_input_coeffs_max": np.float32([-2, 0, 1.5]),
        "nn_output_coeffs_mean": np.float32([10, -1]),
        "nn_output_coeffs_std": np.float32([2, 0.5]),
        **{f"nn_weights_{i + 1}": np.float32(weight.T) for i, weight in enumerate(WEIGHTS)},
        **{f"nn_bias_{i + 1}": np.float32(bias) for i, bias in enumerate(BIASES)},
    }
    with h5py.File(path, "w") as file:
        file.attrs.update(model_info=np.bytes_("A test"), _NCProperties=np.bytes_("version=2"))
        for name, value in (variables | changes).items():
            if value is not None:
                file[name] = value
    return path


def netcdf_answer(x):
    return two_layers((x - [-3, -2, 1]) / [1, 2, 0.5], "hard_sigmoid") * [2, 0.5] + [10, -1]
