"""The polar kernels' polynomial, its second pass, and rows that are computed in two pieces."""

from unittest import mock

import pytest
import torch

import perfkit as pk
from perfkit import Variant
from tests.doubles.interpreter import A2, A5, GPU, check, interpret, interpreter

VARIANTS = [Variant("simd", tile=2048), Variant("simd", tile=2048, reuse_trig=True), Variant("simt")]
LIMIT = 65536


def polar(abs, angle, variant, target=A5):
    return interpret("polar", {"abs": abs, "angle": angle}, variant, target)


def assert_right(abs, angle, variant, target=A5):
    expected = torch.polar(abs.double(), angle.double()).to(torch.complex64)
    parts = map(torch.view_as_real, (polar(abs, angle, variant, target), expected))
    torch.testing.assert_close(*parts, rtol=0, atol=2e-7, equal_nan=True)


def test_all_kernels_use_one_polynomial_up_to_its_limit():
    quarters = (torch.arange(-41721, 41722, 7, dtype=torch.float64) * torch.pi / 2).float()
    angle = torch.cat(
        [quarters, quarters - torch.pi / 4, torch.linspace(-LIMIT, LIMIT, 9001), -torch.zeros(1)]
    )
    with mock.patch.object(interpreter.InterpreterBuilder, "create_sin", None):
        assert_right(torch.tensor(1.0), angle, VARIANTS[0])
        first, *others = (polar(torch.tensor(1.0), angle, variant) for variant in VARIANTS)
    assert all(torch.equal(first, other) for other in others)
    assert first[-1].imag.signbit()


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_angles_of_every_size_are_right(variant):
    for sizes in ([16.1, 18], [18, 24], [-149, 127.9]):
        angle = torch.logspace(*sizes, 500, base=2, dtype=torch.float64).float()
        assert_right(torch.tensor(1.0), -angle, variant)


@pytest.mark.parametrize("variant", [Variant("simd", tile=32, cores=1), Variant("simt", threads=32, cores=1)])
def test_a_nan_does_not_hide_a_large_angle_in_another_tile(variant):
    angle = torch.zeros(100)
    angle[0], angle[32] = 1e30, torch.nan
    assert_right(torch.tensor(1.0), angle, variant)


@pytest.mark.parametrize("target", [A2, GPU], ids=lambda target: target.name)
@pytest.mark.parametrize(("row", "tile"), [(65, 256), (65, 64), (80, 512), (131, 64), (17, 512), (5, 64)])
def test_rows_in_two_pieces(row, tile, target):
    variant = Variant("simd", tile=tile, cores=2)
    for abs, angle in [((3, 1, row), (2, row)), ((5, row), (5, 1))]:
        assert check(pk.Polar(abs, angle), variant, target) < 4e-7
    # Only the tail has this angle.
    angle = torch.ones(row)
    angle[-1] = 1e20
    assert_right(torch.ones(3, 1), angle, variant, target)
