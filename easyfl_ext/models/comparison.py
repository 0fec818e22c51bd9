"""Whether two forms of one model give the same output."""

import torch
from torch import Tensor

#: The gap that another order of float32 operations may leave, as a share of the largest value.
_ROUNDING = 2e-4


def disagreement(found: Tensor, expected: Tensor) -> str:
    """In words, how `found` differs from `expected` by more than rounding. Empty if it does not."""
    if found.shape != expected.shape:
        return f"its output has the shape {tuple(found.shape)} in place of {tuple(expected.shape)}"
    share = max(_ROUNDING, 8 * torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0.0
    wide = torch.promote_types(expected.dtype, torch.float64)
    found, expected = found.to(wide), expected.to(wide)
    finite = expected[expected.isfinite()].abs()
    largest = float(finite.max()) if len(finite) else 0.0
    wrong = ~found.isclose(expected, rtol=0, atol=share * largest, equal_nan=True)
    if not wrong.any():
        return ""
    gap = float((found - expected)[wrong].abs().max())
    return f"its outputs are off by up to {gap:.2g}, where they reach {largest:.2g}"
