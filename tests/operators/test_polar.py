import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import perfkit as pk
from perfkit.kernels.cpu.cores import CORE_COUNTS
from perfkit.operators.polar.broadcast import axes_of
from perfkit.operators.polar.cpu_trig import STREAMED_ELEMENTS

VARIANTS = ["reference", "vendor", "simd", "simt", pk.Variant("simd", reuse_trig=True)]
cores = st.sampled_from(CORE_COUNTS[:4])
tilings = st.one_of(
    st.builds(pk.Variant, st.just("simd"), cores=cores, tile=st.integers(1, 70), reuse_trig=st.booleans()),
    st.builds(pk.Variant, st.just("simt"), cores=cores, threads=st.integers(1, 70), merge_axes=st.booleans()),
)


def assert_accurate(out, abs, angle):
    expected = torch.polar(abs.double(), angle.double())
    assert (out.shape, out.dtype) == (expected.shape, torch.complex64)
    assert ((out - expected).abs() <= 4e-7 * abs.double().abs()).all()


@pytest.mark.parametrize("min_side", [0, 1, 2])
@given(data=st.data(), variant=tilings)
def test_any_broadcast_at_any_tiling(min_side, data, variant):
    shapes = data.draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=8, min_side=min_side, max_side=4))
    inputs = pk.Polar(*shapes.input_shapes).inputs()
    assert_accurate(pk.ops.polar(**inputs, variant=variant), **inputs)


@given(tilings, st.sampled_from([((5, 1, 67), (3, 1)), ((9, 33), (33,)), ((1, 40), (7, 1)), ((), (131,))]))
def test_tiles_that_straddle_rows(variant, shapes):
    inputs = pk.Polar(*shapes).inputs()
    assert_accurate(pk.ops.polar(**inputs, variant=variant), **inputs)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_every_size_of_angle(variant):
    rng = np.random.default_rng(0)
    any_float = rng.integers(2**32, size=200_000, dtype=np.uint32).view(np.float32)
    near_zeros = np.arange(1, 700_000, 3) * (math.pi / 2)
    parts = (
        any_float[np.isfinite(any_float)],
        near_zeros,
        rng.uniform(-(2**21), 2**21, 200_000),
        [3.4028235e38],
    )
    angle = torch.from_numpy(np.concatenate(parts).astype(np.float32))
    abs = torch.from_numpy(rng.uniform(-1e3, 1e3, len(angle)).astype(np.float32))
    assert_accurate(pk.ops.polar(abs, angle, variant=variant), abs, angle)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_special_values_match_torch(variant):
    values = torch.tensor(
        [0.0, -0.0, 1, -2, math.pi / 2, math.pi, 1e-45, 3e38, math.inf, -math.inf, math.nan]
    )
    actual = torch.view_as_real(pk.ops.polar(values[:, None], values, variant=variant))
    expected = torch.view_as_real(torch.polar(values[:, None], values))
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-6, atol=2e-45)
    assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_strided_inputs_and_output(variant):
    abs, angle = torch.rand(6, 10, requires_grad=True).T[::2], torch.randn(12)[::2].expand(5, 6)
    whole = torch.zeros(6, 10, dtype=torch.complex64)
    out = whole.T[::2]
    assert pk.ops.polar(abs, angle, out=out, variant=variant) is out
    assert_accurate(out, abs.detach(), angle)
    assert (whole.T[1::2] == 0).all()


@pytest.mark.parametrize("variant", ["simd", "simt"])
def test_output_that_overlaps_an_input(variant):
    out = torch.randn(20_000, dtype=torch.complex64)
    angle = torch.view_as_real(out).flatten()[:20_000]
    before = angle.clone()
    assert_accurate(pk.ops.polar(torch.ones(()), angle, out=out, variant=variant), torch.ones(()), before)


def test_axes_merge_as_upstream_does():
    assert axes_of((1, 3, 1, 7, 1, 5, 1, 1), (3, 3, 3, 7, 8, 5, 10, 1), True).sizes.tolist() == [
        3,
        3,
        3,
        7,
        8,
        5,
        10,
    ]
    assert axes_of((1, 1, 1, 1, 1), (16, 1, 4, 4, 8), True).sizes.tolist() == [2048]
    unmerged = axes_of((2, 3, 1, 4), (2, 1, 5, 1), False)
    assert [strides.tolist() for strides in unmerged[1:]] == [[60, 20, 4, 1], [12, 4, 0, 1], [5, 0, 1, 0]]


def test_the_callers_thread_count_is_kept():
    before = torch.get_num_threads()
    pk.ops.polar(torch.ones(3), torch.ones(3), variant=pk.Variant("simd", cores=1))
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    "variant", [pk.Variant("simd", tile=1003), pk.Variant("simt", threads=1003)], ids=str
)
def test_a_streamed_output_that_starts_inside_a_cache_line(variant):
    abs, angle = torch.rand(STREAMED_ELEMENTS // 1024 + 1, 1), torch.randn(1024)
    angle[::100] = 1e30
    whole = torch.zeros(len(abs) * 1024 + 20, dtype=torch.complex64)
    out = pk.ops.polar(abs, angle, out=whole[3:-17].view(-1, 1024), variant=variant)
    halves = [pk.ops.polar(half, angle) for half in abs.chunk(2)]
    assert torch.equal(out, torch.cat(halves))
    assert not whole[:3].any() and not whole[-17:].any()


@given(st.data(), st.integers(1, 3000), st.booleans())
def test_staging_of_rows_wider_than_a_vector(data, tile, reuse_trig):
    sizes = data.draw(st.lists(st.sampled_from([2, 3, 8, 9, 17]), min_size=1, max_size=4))
    abs, angle = (torch.rand([size if data.draw(st.booleans()) else 1 for size in sizes]) for _ in range(2))
    variant = pk.Variant("simd", tile=tile, reuse_trig=reuse_trig)
    assert_accurate(pk.ops.polar(abs, angle, variant=variant), abs, angle)


def test_a_tensor_without_memory_is_refused():
    empty = torch.ones(4)
    empty.untyped_storage().resize_(0)
    with pytest.raises(pk.ContractError, match="no memory"):
        pk.ops.polar(empty, torch.ones(4))
