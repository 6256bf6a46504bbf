import numpy as np
import pytest
import torch
from numba import njit

from perfkit.kernels.cpu import floats


@njit
def mapped(function, values):
    return np.array([function(value) for value in values], np.float32)


def assert_same(actual, expected):
    torch.testing.assert_close(torch.from_numpy(actual), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_half_widens_and_every_tie_rounds_as_in_torch(name):
    dtype, bits = getattr(torch, name), np.arange(2**16, dtype=np.uint16)
    halves = torch.from_numpy(bits).view(dtype).float()
    assert_same(mapped(getattr(floats, f"widen_{name}"), bits), halves)

    ties = halves[:-1] / 2 + halves[1:] / 2
    around = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    values = torch.cat([halves, ties, *around, torch.tensor([65519.99, 65520, 3.4e38])])
    assert_same(mapped(getattr(floats, f"round_to_{name}"), values.numpy()), values.to(dtype))
