import re
import textwrap

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets._errors import InputError
from tests.interop.fortran.support import (
    FUNCTIONS,
    X,
    assert_same,
    fkb,
    load,
    neural_fortran,
    real_file,
    refusal,
    rrtmgp,
    run,
    run_fkb,
    two_layers,
)

each_format = pytest.mark.parametrize("write", [fkb, neural_fortran, rrtmgp])


def changed(text, line, change):
    lines = text.split("\n")
    lines[line - 1] = change(lines[line - 1])
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("getting_started_model", [-0.434865, -0.801292]),
        ("simple_model_with_weights", [1.057549, 0.218881]),
    ],
)
def test_known_answers_of_real_fkb_files(name, answer):
    loaded = jn.interop.load_fortran(real_file(f"fkb/{name}.txt"))
    assert_allclose(run(loaded, [1, 2, 3, 4, 5]), answer, atol=1e-6)


def test_a_real_file_without_weights():
    with pytest.raises(InputError, match=r"line 11: .*has no weights"):
        jn.interop.load_fortran(real_file("fkb/simple_model.txt"))


@pytest.mark.parametrize("first", ["leakyrelu 0.25", "leakyrelu -1", "relu 0.3", "step 0"])
def test_fkb(first, tmp_path):
    loaded = load(tmp_path, fkb(first))
    assert_allclose(run(loaded), run_fkb(fkb(first), X), atol=1e-5)
    assert loaded.metadata == {"format": "fkb", "learning_rate": 0.01}
    assert loaded.model.layers[2:4] == (jn.BatchNorm(4, eps=1e-3), jn.Dropout(0.5))


def test_neural_fortran_does_not_apply_the_inputs_activation(tmp_path):
    loaded = load(tmp_path, neural_fortran().replace("2 relu\n3 tanh", "3 tanh\n2 relu"))
    assert_allclose(run(loaded), two_layers(X, "relu"), atol=1e-6)
    assert loaded.metadata == {"format": "neural-fortran"}


@pytest.mark.parametrize("first", FUNCTIONS)
def test_rrtmgp_with_each_activation(first, tmp_path):
    loaded = load(tmp_path, rrtmgp(first))
    assert_allclose(run(loaded), two_layers(X, first), atol=2e-6)
    assert loaded.metadata == {"format": "rrtmgp-nn"}


def test_the_smallest_network_whose_bias_looks_like_an_index(tmp_path):
    assert run(load(tmp_path, "2\n1 1\n1\n3\nrelu"), [2]) == [7]


def test_float64_keeps_the_digits(tmp_path):
    text = "2\n1 1\n1.0-100\n0.12345678901234567D+101\nlinear"
    params = load(tmp_path, text, dtype="float64").params["0"]
    assert (params["bias"], params["weight"]) == (1e-100, 1.2345678901234567e100)
    assert type(params["weight"]) is np.ndarray
    with jax.enable_x64(True):
        weight = load(tmp_path, text, dtype=np.float64).params["0"]["weight"]
    assert (isinstance(weight, jax.Array), weight.dtype) == (True, np.float64)
    assert re.search("line 4: .*too large for float32.*float64", refusal(tmp_path, text))
    with pytest.raises(ValueError, match=r"dtype: expected .* got 'float16'"):
        load(tmp_path, text, dtype="float16")


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "ctrl-z": lambda text: text.rstrip() + "\x1a",
    "upper case": str.upper,
    "blank lines": lambda text: "\n" + text.replace("\n", " \t\n\n"),
    "commas": lambda text: text.replace(" ", " , "),
    "quotes": lambda text: re.sub("[a-z]+", r"'\g<0>   '", text),
    "one line": lambda text: text.replace("\n", " "),
    "a value a line": lambda text: text.replace(" ", "\n"),
    "wrapped": lambda text: "\n".join(textwrap.fill(line, 20) for line in text.split("\n")),
    "d exponents": lambda text: re.sub(
        r"[\d.]+", lambda number: f"{float(number[0]):.7E}".replace("E", "D"), text
    ),
}


@each_format
@pytest.mark.parametrize("form", FORMS)
def test_ways_to_write_the_same_file(write, form, tmp_path):
    assert_same(load(tmp_path, FORMS[form](write())), load(tmp_path, write()))


@pytest.mark.parametrize("form", ["{:6.3f}", "{:10.3E}", "1*{},"])
def test_fields_that_touch(form, tmp_path):
    assert_same(load(tmp_path, fkb(form=form.format)), load(tmp_path, fkb()))


def test_repeat_counts_in_sizes_and_weights(tmp_path):
    assert run(load(tmp_path, "2\n2*2\n2*1.0\n3*0.5, 2\nlinear"), [2, 4]).tolist() == [4, 10]


def test_nan_is_loaded_with_a_notice(tmp_path, capsys):
    bias = load(tmp_path, "2\n1 2\nNaN -Infinity\n1 1\nrelu").params["0"]["bias"]
    np.testing.assert_array_equal(bias, [np.nan, -np.inf])
    assert "NaN or infinite weights" in capsys.readouterr().err


@each_format
def test_truncation_at_every_token(write, tmp_path):
    text = write()
    for token in re.finditer(r"\S+", text):
        cut = text[: token.start()]
        line = cut.rstrip().count("\n") + 1
        assert re.search(rf"line {line}: .*(file ends|no weights|is empty)", refusal(tmp_path, cut))


@pytest.mark.parametrize("form", ["{:.8e}\t", "{:12.4f}", "{:.3f},", "{:.16E}\n"])
def test_a_cut_within_the_last_number(form, tmp_path, capsys):
    text = fkb(form=form.format)
    whole = load(tmp_path, text)
    assert not capsys.readouterr().err
    last = list(re.finditer(r"[^\s,]+", text))[-1]
    line = text.count("\n", 0, last.start()) + 1
    for end in range(last.start() + 1, last.end()):
        assert re.search(f"line {line}: .*(last number|got ')", refusal(tmp_path, text[:end]))
    assert_same(load(tmp_path, text[: last.end()]), whole)


def test_a_last_number_that_may_be_cut_gets_a_notice(tmp_path, capsys):
    assert_same(load(tmp_path, fkb().rstrip()), load(tmp_path, fkb()))
    assert "line 17 has no line end, so its last number, '4', may be" in capsys.readouterr().err
    load(tmp_path, rrtmgp().rstrip())
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("write", "first"), [(fkb, 10), (neural_fortran, 6), (rrtmgp, 3)])
def test_a_value_too_many_or_too_few_names_its_line(write, first, tmp_path):
    def longer(line):
        return f"{line} 1"

    def shorter(line):
        return line.partition(" ")[2]

    for line in range(first, first + 4):
        for change in (longer, shorter):
            assert re.search(rf"line {line}\b", refusal(tmp_path, changed(write(), line, change)))
    cancelling = changed(changed(write(), first, longer), first + 2, shorter)
    assert f"line {first} has 5 values, but the sizes ask for 4" in refusal(tmp_path, cancelling)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (fkb("swish 0"), "line 4: unknown activation 'swish'"),
        (fkb("softsign 0"), "line 4: unknown activation 'softsign'"),
        (neural_fortran("Swish"), "line 4: unknown activation 'Swish'"),
        (rrtmgp("leakyrelu"), "line 7: unknown activation 'leakyrelu'"),
        (fkb("leakyrelu 2"), "line 4: .*alpha to be at most 1, got 2"),
        (fkb("leakyrelu NaN"), "line 4: .*got nan"),
        (fkb().replace("dropout", "relu"), "line 6: relu follows no dense layer"),
        (fkb().replace("dropout", "conv2d"), "line 6: unknown layer 'conv2d'"),
        (fkb().replace("dropout 0.5", "dropout 5"), "line 6: expected a dropout rate"),
        (fkb().replace("input", "inputs"), "line 2: .*got 'inputs'"),
        ("6" + fkb()[1:], "line 8: .*more entries than the 6"),
        ("5" + fkb()[1:], "line 7: expected the learning rate after 5 entries, got 'dense'"),
        ("8" + fkb()[1:], "line 9: expected the name of entry 8 of 8, got 0.01"),
        ("2\ninput 3\ndropout 0.5\n0.01\n", "line 3: .*no layer with weights"),
        (fkb().partition("0.01")[0] + "0.01\n", "line 9: .*has no weights"),
        (changed(fkb(), 12, lambda line: "1.0*******" + line), "line 12: .*asterisks"),
        (neural_fortran().replace("3 tanh", "2 tanh"), "line 5: layer 2 has a second"),
        (rrtmgp().partition("softsign")[0], "line 6: .*early neural-fortran"),
        (rrtmgp() + "relu", "line 9: the model has ended"),
        ("2\n3 0\n", "line 2: .*whole number from 1"),
        ("2\n3 2.5\n", "line 2: .*got 2.5"),
        ("2\n-3 2\n", "line 2: .*got -3"),
        ("2\n3 Inf\n", "line 2: .*got inf"),
        ("99999999999\n3 2\n", "line 1: .*got 99999999999"),
        ("9999999\n3 2\n", "line 2: the file ends before the size of layer 3"),
        ("2\n9999999 9999999\n1 2 3\n", "line 3: the file ends after 3 of the 9999999 biases"),
        ("2\n99999 99999\n99999*0\n9999800001*0\nrelu", "line 4: absurd repeat count"),
        ("name,age\n1,2\n", "line 1: not a model from FKB.*'name'"),
        (bytes(range(128, 256)), "not a model from FKB"),
        (b"CDF\x01" + bytes(20), "nccopy"),
        (b"\x02" + bytes(7) + b"{}", "jn.load"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_mistakes(content, message, tmp_path):
    assert re.search(message, refusal(tmp_path, content))


def test_the_gelu_of_a_fork_of_fkb_has_the_tanh_form(tmp_path):
    x = np.linspace(-3, 3, 13)[:, None]
    expected = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    loaded = load(tmp_path, "3\ninput 1\ndense 1\ngelu 0\n0.01\n0\n1\n")
    assert_allclose(run(loaded, x), expected, atol=1e-6)
