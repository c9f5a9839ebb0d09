import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxnets.interop._fortran.fields import split_line, to_reals

FINITE = st.floats(allow_nan=False, allow_infinity=False)


def es(value, letter="E"):
    """As `ES24.16` writes it: an exponent of three digits takes the letter's place."""
    mantissa, exponent = f"{value:.16e}".split("e")
    return (mantissa + letter * (len(exponent) == 3) + exponent).rjust(23)


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("1.5d2", [150]),
        ("-.5Q-01", [-0.05]),
        ("+2.", [2]),
        ("1D3", [1000]),
        ("1.0-100", [1e-100]),
        ("0.5+101", [5e100]),
        ("+Inf", [math.inf]),
        ("-INFINITY", [-math.inf]),
        ("\N{MINUS SIGN}1", [-1]),
        ("1.0-100.5", [1, -100.5]),
        ("0.1-1000.2-100", [1e-101, 2e-101]),
        ("1.5-12.250", [1.5, -12.25]),
        ("1.500100.250", [1.5, 100.25]),
        ("-.12E+01-.34E+02", [-1.2, -34]),
        ("0.5-Infinity", [0.5, -math.inf]),
    ],
)
def test_spellings(word, values):
    assert to_reals(word) == values


@pytest.mark.parametrize("word", ["NaN", "-nan", "NaN(0x7ff8)"])
def test_nan(word):
    assert math.isnan(*to_reals(word))


@pytest.mark.parametrize(
    "word",
    ["", ".", "-", "1e", "1.5E+", "e5", "1_0", "0x10", "2024-01", "1.234.567", "1.5****", "٣"],
)
def test_what_is_no_number(word):
    assert to_reals(word) is None


@pytest.mark.slow
@given(st.lists(FINITE, max_size=6), st.sampled_from("EeDd"), st.sampled_from([" ", ",", "\t", ""]))
def test_exponential_fields_apart_or_touching(values, letter, gap):
    values = values if gap else [abs(value) for value in values]
    assert split_line(gap.join(es(value, letter).strip() for value in values), 0) == values
    assert split_line("".join(es(value, letter) for value in values), 0) == values


@given(st.lists(st.integers(-99_999, 999_999), max_size=8))
def test_f7_3_fields_that_may_be_full(thousandths):
    values = [count / 1000 for count in thousandths]
    assert split_line("".join(f"{value:7.3f}" for value in values), 0) == values


@given(st.lists(st.tuples(st.integers(1, 9), FINITE), max_size=4))
def test_repeat_counts(runs):
    line = " , ".join(f"{count}*{value!r}" for count, value in runs)
    assert split_line(line, 36) == [value for count, value in runs for _ in range(count)]
