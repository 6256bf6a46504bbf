import math
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.operators.batch.quant import code_values

QUANTS = ["int8", "fp8", "hifloat8"]


def test_hifloat8_codes():
    values = code_values(torch.uint8).tolist()
    known = {0x00: 0, 0x01: 2**-22, 0x07: 2**-16, 0x08: 1, 0x0F: 1.875, 0x10: 2, 0x18: 0.5, 0x6E: 2**15}
    assert {code: values[code] for code in known} == known
    assert (values[0x88], values[0x6F], values[0xEF]) == (-1, math.inf, -math.inf)
    assert math.isnan(values[0x80])
    assert len(set(values)) == 256


@given(st.sampled_from(QUANTS), st.integers(0, 99), st.integers(-17, 12))
def test_each_value_goes_to_its_nearest_code(quant, seed, exponent):
    values = torch.randn(3, 40, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    stored, scales = pk.quantise(values, quant)
    codes = code_values(stored.dtype)
    grid = codes[codes.isfinite()] * scales.float()[:, None, None]
    nearest = (values[..., None] - grid).abs().amin(-1)
    error = (pk.dequantise(stored, scales) - values).abs()
    assert (error <= nearest + 1e-6 * values.abs().max()).all()


@pytest.mark.parametrize("quant", QUANTS)
def test_zeros_and_tiny_negatives_stay_finite(quant):
    values = torch.tensor([[0.0, 0.0], [1.0, -1e-30]])
    torch.testing.assert_close(pk.dequantise(*pk.quantise(values, quant)), values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [1, 1e-3, 1e-4, 1e-5])
def test_small_values_keep_their_precision(size):
    values = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)) * size
    assert (pk.dequantise(*pk.quantise(values)) - values).norm() < 0.01 * values.norm()


def test_the_packed_row_byte_by_byte():
    latent = torch.cat([torch.full((128,), 127.0 * scale) for scale in (1, -2, 4, 0.5)])
    rope = torch.arange(64, dtype=torch.float16)
    codes = bytes([127] * 128 + [256 - 127] * 128 + [127] * 256)
    expected = codes + struct.pack("<64e", *range(64)) + struct.pack("<4f", 1, 2, 4, 0.5)
    assert pk.pack_kv(latent, rope).numpy().tobytes() == expected


@pytest.mark.parametrize("quant", QUANTS)
def test_rope_bytes_survive_packing_even_when_they_look_like_nans(quant):
    rope = torch.full((2, 1, 128), 0x7F, dtype=torch.uint8).view(torch.bfloat16)
    latent = torch.randn(2, 1, 512, generator=torch.Generator().manual_seed(0))
    latent_back, rope_back = pk.unpack_kv(pk.pack_kv(latent, rope, quant), torch.bfloat16)
    assert torch.equal(rope_back, rope)
    assert (latent_back - latent).norm() < 0.03 * latent.norm()


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda: pk.quantise(torch.ones(4), "int4"), "quant"),
        (lambda: pk.quantise(torch.tensor([1, math.nan])), "values"),
        (lambda: pk.quantise(torch.tensor([1e30])), "values"),
        (lambda: pk.quantise(torch.tensor([1e-7])), "values"),
        (lambda: pk.quantise(torch.ones(4, dtype=torch.int8)), "values"),
        (lambda: pk.pack_kv(torch.ones(2, 512), torch.ones(2, 64)), "rope"),
        (lambda: pk.pack_kv(torch.ones(2, 576), torch.ones(2, 64).half()), "latent"),
        (lambda: pk.unpack_kv(torch.ones(512, dtype=torch.int8), torch.float16), "packed"),
    ],
)
def test_bad_input_is_named(call, argument):
    with pytest.raises(pk.ContractError) as caught:
        call()
    assert caught.value.argument == argument
