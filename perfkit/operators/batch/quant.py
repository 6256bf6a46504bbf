"""The 8-bit formats, a symmetric quantiser, and the packed 656-byte cache row."""

import math
from functools import cache

import torch
from torch import Tensor

from perfkit.errors import ContractError, require_among

LATENT_DIM = 512
ROPE_DIM = 64
SCALE_GROUP = 128
ROPE_OFFSET = LATENT_DIM
SCALES_OFFSET = ROPE_OFFSET + 2 * ROPE_DIM
PACKED_BYTES = SCALES_OFFSET + 4 * (LATENT_DIM // SCALE_GROUP)

HALF_DTYPES = (torch.float16, torch.bfloat16)
STORAGE = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "hifloat8": torch.uint8}
QUANT_OF = {dtype: quant for quant, dtype in STORAGE.items()}
# The number is torch_npu.hifloat8, which cannot be imported without CANN.
HIFLOAT8_NAMES = ("hifloat8", 290)

# A group's largest magnitude is scaled to this value. hifloat8 reaches 32768, but has all three fraction bits
# only below 16.
_FULL_SCALE = {"int8": 127.0, "fp8": 448.0, "hifloat8": 15.0}
_ROWS_AT_ONCE = 4096


def quantise(
    values: Tensor, quant: str = "int8", scale_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Return the 8-bit tensor and its scales, with one symmetric scale for each vector of the last axis.

    Args:
        values: A floating-point tensor of finite values.
        quant: `"int8"`, `"fp8"` (e4m3fn) or `"hifloat8"`, which is stored as uint8.
        scale_dtype: float16 or float32. Unset, as the indexer takes them: float16 only for int8.
    """
    require_among("quantise", "quant", quant, STORAGE)
    _require_floats("quantise", "values", values)
    scale_dtype = scale_dtype or (torch.float16 if quant == "int8" else torch.float32)
    require_among("quantise", "scale_dtype", scale_dtype, (torch.float16, torch.float32))
    stored = values.new_empty(values.shape, dtype=STORAGE[quant])
    scales = values.new_empty(values.shape[:-1], dtype=scale_dtype)
    width = values.shape[-1]
    flat = values.detach().reshape(-1, width), stored.view(-1, width), scales.view(-1)
    for rows, stored_rows, row_scales in zip(*(part.split(_ROWS_AT_ONCE) for part in flat), strict=True):
        rows = rows.float()
        row_scales.copy_(_scales(rows.abs().amax(-1), _FULL_SCALE[quant], scale_dtype))
        stored_rows.copy_(_encode(rows / row_scales[:, None], quant))
    # A few vectors that are too small for a scale do no harm. If all are too small, the tensor would be lost.
    smallest_scale = torch.finfo(scale_dtype).tiny * torch.finfo(scale_dtype).eps
    if scales.numel() and scales.max() == smallest_scale and (peak := float(values.abs().max())):
        reason = (
            f"expected values large enough for a {scale_dtype} scale, got a largest magnitude of {peak:.3g}"
        )
        raise ContractError("quantise", "values", peak, reason)
    return stored, scales


def dequantise(stored: Tensor, scales: Tensor) -> Tensor:
    """Return the float32 values of a `quantise` result.

    Args:
        stored: The 8-bit tensor.
        scales: One scale for each vector of its last axis.
    """
    require_among("dequantise", "stored", getattr(stored, "dtype", type(stored)), QUANT_OF)
    if scales.shape != stored.shape[:-1]:
        reason = f"expected shape {tuple(stored.shape[:-1])}, got {tuple(scales.shape)}"
        raise ContractError("dequantise", "scales", tuple(scales.shape), reason)
    return decode(stored.view(torch.uint8), stored.dtype) * scales.float()[..., None]


def pack_kv(latent: Tensor, rope: Tensor, quant: str = "int8") -> Tensor:
    """Return the `[..., 656]` cache rows that the quantised attention takes.

    A row has 512 codes, 64 rope values and 4 float32 scales.

    Args:
        latent: Floating-point values of shape `[..., 512]`.
        rope: Values of shape `[..., 64]`, in the query's dtype: float16 or bfloat16.
        quant: `"int8"`, `"fp8"` or `"hifloat8"`.
    """
    require_among("pack_kv", "quant", quant, STORAGE)
    _require_floats("pack_kv", "latent", latent)
    _require_floats("pack_kv", "rope", rope)
    require_among("pack_kv", "rope", rope.dtype, HALF_DTYPES)
    for name, tensor, width in (("latent", latent, LATENT_DIM), ("rope", rope, ROPE_DIM)):
        expected, shape = (*latent.shape[:-1], width), tuple(tensor.shape)
        if shape != expected:
            raise ContractError("pack_kv", name, shape, f"expected shape {expected}, got {shape}")
    stored, scales = quantise(latent.unflatten(-1, (-1, SCALE_GROUP)), quant, torch.float32)
    parts = stored.flatten(-2), rope.detach().contiguous(), scales
    return torch.cat([part.view(torch.uint8) for part in parts], -1).view(stored.dtype)


def unpack_kv(packed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the latent and rope values that attention reads from packed rows.

    Args:
        packed: The `[..., 656]` rows from `pack_kv`.
        dtype: The query's dtype, float16 or bfloat16. Both results have it.
    """
    require_among("unpack_kv", "packed", getattr(packed, "dtype", type(packed)), QUANT_OF)
    require_among("unpack_kv", "dtype", dtype, HALF_DTYPES)
    if packed.shape[-1:] != (PACKED_BYTES,):
        shape = tuple(packed.shape)
        raise ContractError("unpack_kv", "packed", shape, f"expected rows of {PACKED_BYTES}, got {shape}")
    rope = packed[..., ROPE_OFFSET:SCALES_OFFSET].view(torch.uint8).contiguous().view(dtype)
    scales = packed[..., SCALES_OFFSET:].view(torch.uint8).contiguous().view(torch.float32)
    latent = dequantise(packed[..., :LATENT_DIM].unflatten(-1, (-1, SCALE_GROUP)), scales)
    return latent.flatten(-2).to(dtype), rope


def decode(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the float32 values of bytes in the format that `dtype` stores."""
    if dtype == torch.int8:
        return codes.view(dtype).float()
    return code_values(dtype).to(codes.device)[codes.int()]


@cache
def code_values(dtype: torch.dtype) -> Tensor:
    """Return the value of each of the 256 bytes in the format that `dtype` stores."""
    if dtype == STORAGE["hifloat8"]:
        return torch.tensor([_hifloat8_value(code) for code in range(256)], dtype=torch.float32)
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()


def _require_floats(op: str, name: str, values: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise ContractError(op, name, type(values), f"expected a torch.Tensor, got {type(values).__name__}")
    require_among(op, name, values.dtype, (*HALF_DTYPES, torch.float32, torch.float64))
    if values.shape[-1:] in ((), (0,)):
        shape = tuple(values.shape)
        raise ContractError(op, name, shape, f"expected a last axis that holds values, got shape {shape}")


def _scales(peaks: Tensor, full_scale: float, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    exact = peaks / full_scale
    # Subnormal scales are coarse. They are rounded up, so that no value is clipped and no scale is zero.
    step = limits.tiny * limits.eps
    scales = torch.where(exact < limits.tiny, (exact / step).ceil().clamp(min=1) * step, exact).to(dtype)
    if not scales.isfinite().all():
        peak = float(peaks.max())
        reason = f"expected finite values whose scale fits in {dtype}, got a magnitude of {peak}"
        raise ContractError("quantise", "values", peak, reason)
    return scales


def _encode(scaled: Tensor, quant: str) -> Tensor:
    scaled = scaled.clamp(-_FULL_SCALE[quant], _FULL_SCALE[quant])
    if quant == "int8":
        return scaled.round()
    if quant == "fp8":
        return scaled
    magnitudes, codes = code_values(torch.uint8)[:128].to(scaled.device).sort()
    nearest = codes[torch.bucketize(scaled.abs(), (magnitudes[:-1] + magnitudes[1:]) / 2, right=True)]
    # There is no negative zero: that code is NaN.
    return nearest + 128 * ((scaled < 0) & (nearest != 0))


def _hifloat8_value(code: int) -> float:
    special = {0x00: 0.0, 0x80: math.nan, 0x6F: math.inf, 0xEF: -math.inf}
    if code in special:
        return special[code]
    sign = -1.0 if code & 0x80 else 1.0
    bits = f"{code & 0x7F:07b}"
    for prefix, exponent_bits in (("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0)):
        if bits.startswith(prefix):
            rest = bits.removeprefix(prefix)
            field, fraction = rest[:exponent_bits], rest[exponent_bits:]
            exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if field else 0
            return sign * math.ldexp(1 + int(fraction, 2) / 2 ** len(fraction), exponent)
    return math.ldexp(sign, int(bits, 2) - 23)
