"""A kernel with a known result. The corrections use Triton's internals, which a release may change."""

import torch
import triton
import triton.language as tl

from perfkit.kernels.interpreter.launching import Launches

_SIDE = 16


@triton.jit
def _probe(values: tl.tensor, results: tl.tensor, SIDE: tl.constexpr) -> None:
    offsets = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tile = tl.load(values + offsets)
    product = (tl.dot(tile, tile) * 1.125).to(tl.bfloat16)
    tl.store(results + offsets, tl.where(tile < -tile, product, tile + tile))
    tl.store(results + SIDE * SIDE + tl.arange(0, SIDE), tl.sum(tile, 0))


def require_right_values() -> None:
    """Raise unless the corrected interpreter computes and rounds bfloat16 as torch does."""
    tile = (torch.arange(_SIDE * _SIDE) % 13 - 6).reshape(_SIDE, _SIDE).bfloat16()
    product = (tile.float() @ tile.float() * 1.125).bfloat16()
    expected = torch.cat([torch.where(tile < 0, product, tile + tile), tile.sum(0, keepdim=True)])
    results = torch.zeros_like(expected)
    launches = Launches()
    with launches.interpreted():
        _probe[(1,)](tile, results, _SIDE)
    if launches.count != 1:
        raise RuntimeError("perfkit cannot follow its launches")
    if not torch.equal(results, expected):
        raise ArithmeticError("it gives wrong values for bfloat16")
