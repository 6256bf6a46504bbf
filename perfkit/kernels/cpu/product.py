"""A matrix product that a Numba kernel can call on one core, between its own steps.

Both operands are arrays of 32-bit *words*. A word is one float32, two bfloat16 or four 8-bit integers, which
lie next to each other on the axis that is summed. So one loop serves all three kinds of multiplier.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, int64, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from perfkit.kernels.cpu.addresses import address_of, prefetch
from perfkit.kernels.cpu.emit import INT32, emit_call, emit_splat
from perfkit.kernels.cpu.jit import cached_njit

# A kind of word is named by the number of values that it holds.
FLOAT32, BFLOAT16_PAIR, INT8_QUAD = 1, 2, 4

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
_HAS_AVX512 = "+avx512f" in _FEATURES
# A processor with AMX has its bfloat16 speed there, and is not known to gain from the vector instruction.
HAS_BFLOAT16_UNITS = "+avx512bf16" in _FEATURES and "+amx-bf16" not in _FEATURES
HAS_INT8_UNITS = "+avx512vnni" in _FEATURES
_INSTRUCTIONS = {
    BFLOAT16_PAIR: "llvm.x86.avx512bf16.dpbf16ps.512" if HAS_BFLOAT16_UNITS else "",
    INT8_QUAD: "llvm.x86.avx512.vpdpbusd.512" if HAS_INT8_UNITS else "",
}

# A block of sums stays in registers. It has `BLOCK_ROWS` rows, and one of these numbers of vectors a row.
BLOCK_ROWS = 6
LANES = 16 if _HAS_AVX512 else 8
_BLOCK_VECTORS = (4, 2, 1) if _HAS_AVX512 else (2, 1)
BLOCK_COLUMNS = LANES * _BLOCK_VECTORS[0]
LINE_WORDS = 16

_WORDS, _FLOATS = ir.VectorType(INT32, LANES), ir.VectorType(ir.FloatType(), LANES)


@cached_njit()
def new_matrix(rows: int, columns: int) -> np.ndarray:
    """Return float32 zeros of at least this shape, in whole blocks."""
    # With an odd number of cache lines in a row, the rows do not compete for the same sets of the cache.
    rows, columns = -(-rows // BLOCK_ROWS) * BLOCK_ROWS, (-(-columns // LINE_WORDS) | 1) * LINE_WORDS
    flat = np.zeros(rows * columns + LINE_WORDS, np.float32)
    first = -(address_of(flat, 0) // 4) % LINE_WORDS
    return flat[first : first + rows * columns].reshape(rows, columns)


@cached_njit()
def multiply(
    kind: int,
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
    shape: tuple[int, int, int],
    adds: bool,
    later_rows: np.ndarray,
    row_bytes: int,
) -> None:
    """Write `left @ right` to `out` as float32, or add it. `shape` is the rows, the depth and the columns.

    It works in whole blocks, so all three must come from `new_matrix`. With `INT8_QUAD`, `left` is unsigned.
    Between blocks it prefetches the addresses in `later_rows`, so that the next gather need not wait.
    """
    rows, depth, columns = shape
    strides = left.strides[0], right.strides[0], out.strides[0]
    rows_per_block = -(-len(later_rows) // (-(-rows // BLOCK_ROWS) * -(-columns // BLOCK_COLUMNS)))
    column = prefetched = 0
    while column < columns:
        vectors = _BLOCK_VECTORS[0]
        while (vectors - 1) * LANES >= columns - column:
            vectors //= 2
        for row in range(0, rows, BLOCK_ROWS):
            for later in range(prefetched, min(prefetched + rows_per_block, len(later_rows))):
                prefetch(later_rows[later], row_bytes)
            prefetched += rows_per_block
            addresses = (
                address_of(left, row),
                address_of(right, 0) + 4 * column,
                address_of(out, row) + 4 * column,
            )
            _multiply_block(kind, vectors, addresses, strides, depth, adds)
        column += vectors * LANES


@intrinsic
def _multiply_block(
    context: Any, kind: Any, vectors: Any, addresses: Any, strides: Any, depth: Any, adds: Any
) -> Any:
    """Multiply one block. Numba has no vector type, so this is written in LLVM's IR."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        kind, vectors, addresses, strides, depth, adds = operands
        parts = (cgutils.unpack_tuple(builder, values) for values in (addresses, strides))
        matrices = list(zip(*parts, strict=True))
        for each_kind in (FLOAT32, BFLOAT16_PAIR, INT8_QUAD):
            for count in _BLOCK_VECTORS:
                is_kind = builder.icmp_signed("==", kind, kind.type(each_kind))
                is_count = builder.icmp_signed("==", vectors, vectors.type(count))
                with builder.if_then(builder.and_(is_kind, is_count)):
                    _emit_block(builder, each_kind, count, matrices, depth, adds)

    triple = types.UniTuple(int64, 3)
    return types.void(int64, int64, triple, triple, int64, types.boolean), emit


def _emit_block(builder: Any, kind: int, vectors: int, matrices: list[Any], depth: Any, adds: Any) -> None:
    left, right, out = matrices
    size = depth.type

    def pointer(matrix: Any, row: Any, column: Any, value_type: Any) -> Any:
        address, row_bytes = matrix
        start = builder.inttoptr(builder.add(address, builder.mul(row, row_bytes)), INT32.as_pointer())
        return builder.bitcast(builder.gep(start, [column]), value_type.as_pointer())

    zeros = (_WORDS if kind == INT8_QUAD else _FLOATS)(None)
    places = [(row, vector * LANES) for row in range(BLOCK_ROWS) for vector in range(vectors)]
    sums = {place: cgutils.alloca_once_value(builder, zeros) for place in places}
    with cgutils.for_range(builder, depth) as step:
        for (row, column), total in sums.items():
            words = emit_splat(builder, builder.load(pointer(left, size(row), step.index, INT32)), LANES)
            others = builder.load(pointer(right, step.index, size(column), _WORDS), align=4)
            builder.store(_multiply_add(builder, kind, builder.load(total), words, others), total)
    for (row, column), total in sums.items():
        place, value = pointer(out, size(row), size(column), _FLOATS), builder.load(total)
        value = builder.sitofp(value, _FLOATS) if kind == INT8_QUAD else value
        added = builder.fadd(value, builder.load(place, align=4))
        builder.store(builder.select(adds, added, value), place, align=4)


def _multiply_add(builder: Any, kind: int, total: Any, left: Any, right: Any) -> Any:
    """Add the products of two vectors of words to `total`. Without the units, take the words apart first."""
    if instruction := _INSTRUCTIONS.get(kind):
        return emit_call(builder, instruction, total.type, total, left, right)
    bits = 32 // kind
    for part in range(kind):
        # Move this part to the top of the word, and clear the bits below it.
        above, below = _WORDS(32 - bits * (part + 1)), _WORDS(32 - bits)
        a, b = (builder.shl(words, above) for words in (left, right))
        if kind == INT8_QUAD:
            total = builder.add(total, builder.mul(builder.lshr(a, below), builder.ashr(b, below)))
        else:
            a, b = (builder.bitcast(builder.shl(builder.lshr(top, below), below), _FLOATS) for top in (a, b))
            total = emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, total)
    return total
