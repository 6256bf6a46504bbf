"""The matrix product of the CPU kernels, with each kind of word."""

import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba import njit

from perfkit.kernels.cpu.floats import exp_below_zero
from perfkit.kernels.cpu.product import BFLOAT16_PAIR, FLOAT32, INT8_QUAD, multiply, new_matrix

DTYPES = {FLOAT32: torch.float32, BFLOAT16_PAIR: torch.bfloat16, INT8_QUAD: torch.int8}
AVX512 = "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni,+avx512bf16"
PRINT_ASSEMBLY = """
import numba, numpy as np
from perfkit.kernels.cpu.product import multiply
matrix = numba.float32[:, ::1]
shape = numba.types.UniTuple(numba.int64, 3)
signature = numba.int64, matrix, matrix, matrix, shape, numba.boolean, numba.int64[::1], numba.int64
compiled = numba.njit(signature)(multiply.py_func)
print(compiled.inspect_asm(compiled.signatures[0]))
"""


def in_blocks(words):
    matrix = new_matrix(*words.shape)
    matrix.view(np.int32)[: words.shape[0], : words.shape[1]] = words
    return matrix


@given(st.sampled_from(list(DTYPES)), st.tuples(*[st.integers(1, 150)] * 3), st.booleans())
def test_products_of_small_integers_are_exact(kind, shape, adds):
    rows, depth, columns = shape
    generator = torch.Generator().manual_seed(depth)
    left = torch.randint(0, 256, (rows, depth * kind), generator=generator)
    right = torch.randint(-128, 128, (columns, depth * kind), generator=generator)
    left_words, right_words = (side.to(DTYPES[kind]).view(torch.int32).numpy() for side in (left, right))
    out = new_matrix(rows, columns)
    out[:] = 7
    multiply(kind, in_blocks(left_words), in_blocks(right_words.T), out, shape, adds, np.zeros(0, int), 0)
    assert np.array_equal(out[:rows, :columns], (left @ right.T).numpy() + 7 * adds)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for an x86 processor")
def test_a_processor_with_the_units_gets_their_instructions():
    environment = os.environ | {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": AVX512}
    assembly = subprocess.check_output([sys.executable, "-c", PRINT_ASSEMBLY], env=environment, text=True)
    for instruction in ("vfmadd231ps", "vdpbf16ps", "vpdpbusd"):
        # The widest block keeps 24 sums in registers.
        assert len(set(re.findall(rf"{instruction}\s.*(%zmm\d+)\n", assembly))) >= 24


def test_exp_below_zero():
    exp = njit(lambda values: np.array([exp_below_zero(value) for value in values]))
    values = -np.geomspace(1e-8, 87, 100_000, dtype=np.float32)
    np.testing.assert_allclose(exp(values), np.exp(values.astype(float)), rtol=2**-23)
    special = np.array([0, -88, -3e38, -np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(exp(special), [1, 0, 0, 0, np.nan])
