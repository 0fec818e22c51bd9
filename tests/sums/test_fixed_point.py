"""Sums in whole numbers, against Python's exact fractions."""

import math
import os
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from easyfl_ext.messages import MessageError
from easyfl_ext.sums.fixed_point import OutOfRange, Vector, slot_of, term
from easyfl_ext.sums.terms import moments_of, sums_of


def summed(parts):
    """Through bytes, and under a mask that the first party adds and the last subtracts."""
    slots, mask = list(parts[0]), os.urandom(10_000)
    total = Vector(slots)
    for place, terms in enumerate(parts):
        vector = Vector.of(slots, terms, len(parts))
        for subtracts in [False] * (place == 0) + [True] * (place == len(parts) - 1):
            vector.add_mask(lambda size: mask[:size], subtracts)
        total.add_bytes(memoryview(b"".join(vector.parts())))
    assert total.begins_with_zeros
    return total


NARROW, WIDE = st.floats(-1e6, 1e6, width=32), st.floats(-1e50, 1e50)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(NARROW, WIDE, WIDE, st.integers(-(2**59), 2**59)), min_size=3, max_size=6))
def test_a_sum_is_the_exact_one_but_for_each_partys_rounding(rows):
    total = summed(
        [
            term(("narrow",), torch.tensor([narrow]), 7.0)
            | term(("wide",), torch.tensor([first, second], dtype=torch.float64))
            | term(("whole",), torch.tensor(whole))
            for narrow, first, second, whole in rows
        ]
    )
    narrow, wide, whole = total.places
    exact = [sum(map(Fraction, column)) for column in zip(*rows, strict=True)]
    assert float(total.tensor(narrow)) == pytest.approx(7 * exact[0], rel=2**-23, abs=len(rows) * 2**-33)
    assert all(
        abs(ours - own) <= len(rows) * 2**-161 for ours, own in zip(total.fractions(wide), exact[1:3], strict=True)
    )
    assert int(total.tensor(whole)) == exact[3]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("parties", [3, 4, 10])
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 31), (torch.float64, 223), (torch.int64, 63)])
def test_values_at_the_bound_do_not_wrap_and_the_next_is_refused(dtype, bits, parties, sign):
    if dtype is torch.int64:
        largest = torch.tensor([(2**bits - 1) // parties])
        beyond = largest + 1
    else:
        beyond = torch.tensor([2.0**bits / parties], dtype=dtype)
        while Fraction(beyond.item()) * parties < 2**bits:
            beyond = beyond.nextafter(2 * beyond)
        largest = beyond.nextafter(0 * beyond)
    total = summed([term(("x",), sign * largest.repeat(2))] * parties)
    assert total.tensor(*total.places).tolist() == pytest.approx([sign * parties * largest.item()] * 2, rel=1e-7)
    with pytest.raises(OutOfRange, match="beyond"):
        summed([term(("x",), sign * beyond)] * parties)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_is_refused(value):
    with pytest.raises(OutOfRange, match="not finite"):
        summed([term(("x",), torch.tensor([1.0, value]))] * 3)


def test_complex_values_keep_their_type():
    values = torch.tensor([[1 + 2j, -0.5j]])
    total = summed([term(("x",), values, 2.0)] * 3)
    assert torch.equal(total.tensor(*total.places, 6.0), values)


@pytest.mark.parametrize(("centre", "spread"), [(1.7e12, 1e-3), (0.1, 0.0), (1e-12, 1e-13), (-1e25, 1e12)])
def test_a_deviation_survives_a_mean_that_dwarfs_it(centre, spread):
    means = [centre - spread, centre, centre + spread]
    total = summed([term(("x",), sums_of(10, mean, 10 * spread**2)) for mean in means])
    mean = sum(map(Fraction, means)) / 3
    squares = 30 * spread**2 + float(10 * sum((Fraction(own) - mean) ** 2 for own in means))
    assert moments_of(*total.fractions(*total.places)) == pytest.approx((30, mean, squares), rel=1e-12, abs=0)


@pytest.mark.parametrize("text", ["", "[[],1,2]", '[["x"],"float16",[1]]', '[["x"],"int64",[-1]]', '[[{}],"int64",[]]'])
def test_a_slot_from_elsewhere_is_checked(text):
    with pytest.raises(MessageError):
        slot_of(text)
