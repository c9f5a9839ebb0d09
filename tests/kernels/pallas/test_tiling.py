import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxnets_kernels.pallas.tiling import choose

SIZES = st.integers(1, 40) | st.integers(1, 1 << 20)


@pytest.mark.parametrize(
    ("shape", "axis", "regime", "tile"),
    [
        ((50000, 80), 1, "packed", (16, 80)),
        ((1000, 1000), 1, "packed", (4, 1000)),
        ((16384, 8192), 1, "row", (1, 8192)),
        ((80, 50000), 1, "split", (1, 3584)),
        ((4096, 4096), 0, "columns", (64, 128)),
    ],
)
def test_regimes(shape, axis, regime, tile):
    chosen = choose(*shape, axis, 4)
    assert (chosen.regime, chosen.tile) == (regime, tile)


def test_a_few_wide_rows_fill_an_h100():
    assert 80 * (50000 // choose(80, 50000, 1, 4).tile[1]) >= 4 * 132


@pytest.mark.parametrize(
    ("width", "itemsize", "vector"), [(80, 4, 4), (80, 2, 8), (28996, 2, 4), (50257, 4, 1)]
)
def test_loads_are_as_wide_as_alignment_allows(width, itemsize, vector):
    assert choose(256, width, 1, itemsize).vector == vector


@pytest.mark.slow
@settings(max_examples=2000)
@given(SIZES, SIZES, st.integers(0, 1), st.sampled_from([2, 4]))
def test_any_tile_is_legal(rows, columns, axis, itemsize):
    chosen = choose(rows, columns, axis, itemsize)
    (height, width), (unit_height, unit_width) = chosen.tile, chosen.unit
    assert unit_height <= height <= rows
    assert unit_width <= width <= columns
    assert height % unit_height == 0
    assert width % unit_width == 0 or (axis == 1 and width == columns)
    assert columns % chosen.vector == width % chosen.vector == 0
    assert 4 % (chosen.warps[0] * chosen.warps[1]) == 32 % (chosen.lanes[0] * chosen.lanes[1]) == 0
    loads = height // unit_height * -(-width // unit_width)
    assert loads * chosen.vector <= 64  # registers of a thread, for each operand
