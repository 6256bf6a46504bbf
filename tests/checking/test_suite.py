"""The result check catches every kernel with a bug, and refuses no right kernel."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import perfkit as pk
from tests.checking import polar_kernels as polar
from tests.checking.attention_kernels import attention
from tests.checking.common import by_address, by_address_and_version, by_shape, by_value, keeping, load
from tests.checking.indexer_kernels import indexer

BSND = {"layout_query": "BSND", "layout_kv": "BSND"}
TND = {"layout_query": "TND", "layout_kv": "TND"}
RAGGED = {"q_len": (3, 1, 2, 2), "kv_len": (300, 170, 5, 1), "page_size": 16}
SEEDS = (0, 1)


def given(case, **more):
    return pk.Case.from_inputs(case.op, **case.inputs() | more)


POLAR = pk.Polar((37, 21), (21,))
SCALAR_ABS, SCALAR_ANGLE = pk.Polar((), (50,)), pk.Polar((50,), ())
PREALLOCATED = replace(POLAR, preallocate=True)
STRIDED = pk.Case.from_inputs(
    "polar", abs=torch.arange(1.0, 61).view(6, 10).T, angle=torch.ones(6).expand(10, 6)
)

INDEXER = pk.Indexer(q_len=(3, 2), kv_len=(700, 650), heads=16, topk=64, page_size=16)
INDEXER_DECODE = pk.Indexer(kv_len=1000, heads=16, topk=64)
INDEXER_RAGGED = pk.Indexer(**RAGGED, heads=8, topk=32)
INDEXER_VALUES = given(replace(INDEXER_RAGGED, **BSND), return_value=True)
INDEXER_INT8, INDEXER_FP8 = (replace(INDEXER, quant=quant) for quant in ("int8", "fp8"))
INDEXER_HIFLOAT8 = pk.Indexer(q_len=2, kv_len=3000, heads=8, quant="hifloat8")
COMPRESSED = replace(INDEXER, q_len=(6, 5), kv_len=(2800, 2602), ratio=4)
COMPRESSED_MTP = pk.Indexer(q_len=2, kv_len=4001, heads=16, topk=64, ratio=4, quant="int8")
COMPRESSED_128 = replace(INDEXER, q_len=8, kv_len=128 * 300 + 3, ratio=128, quant="fp8")

ATTENTION = pk.SparseAttention(q_len=(4, 2), kv_len=(700, 650), heads=8, topk=128, page_size=16)
DECODE = pk.SparseAttention(kv_len=1000, heads=8, topk=128)
PREFILL = pk.SparseAttention(q_len=100, kv_len=200, heads=2, topk=64)
ATTENTION_RAGGED = pk.SparseAttention(**RAGGED, heads=4, topk=64)
BLOCKS = replace(ATTENTION, block_size=4, topk=32)
STATISTICS = given(replace(ATTENTION, **BSND), return_softmax_lse=True)
SINKS = given(ATTENTION, sinks=torch.zeros(8))
ATTENTION_INT8, ATTENTION_FP8 = (replace(ATTENTION, quant=quant) for quant in ("int8", "fp8"))
ATTENTION_HIFLOAT8 = pk.SparseAttention(q_len=2, kv_len=150, heads=4, quant="hifloat8")
NO_ROPE = replace(ATTENTION, rope=False)
INT8_STATISTICS = given(ATTENTION_INT8, return_softmax_lse=True)

PIPELINE = pk.Pipeline(q_len=(3, 2), kv_len=(400, 350), heads=8, index_heads=8, topk=64)


def pipeline(select=indexer, attend=attention):
    def run(indexer, attention):
        indices = select(**indexer)
        indices = indices if isinstance(indices, torch.Tensor) else indices[0]
        out = attend(**attention, sparse_indices=indices)
        return indices, out if isinstance(out, torch.Tensor) else out[0]

    return run


def returns_last_result(kernel):
    """As a kernel does whose result is read before it has finished."""
    results = []

    def run(**arguments):
        results.append(kernel(**arguments))
        return results[-2:][0]

    return run


def bugs(kernel, *cases_by_bug, **options):
    return [
        pytest.param(
            lambda bug=bug: partial(kernel, bug=bug, **options), cases, id=f"{kernel.__name__}: {bug}"
        )
        for bug, *cases in cases_by_bug
    ]


def functions(*cases_by_function):
    return [
        pytest.param(lambda function=function: function, cases, id=f"polar: {function.__name__}")
        for function, *cases in cases_by_function
    ]


def caches(kernel, *cases_by_cache):
    return [
        pytest.param(
            partial(keeping, kernel, name, key), cases, id=f"{kernel.__name__}: {name} kept {key.__name__}"
        )
        for name, key, *cases in cases_by_cache
    ]


def pipelines(*stages_by_name):
    cases = [PIPELINE, replace(PIPELINE, quant="int8"), replace(PIPELINE, dtype="float16", **BSND)]
    return [pytest.param(make, cases, id=f"pipeline: {name}") for name, make in stages_by_name]


BUGGY = [
    *functions(
        (polar.float32_reduction, POLAR, SCALAR_ANGLE, STRIDED),
        (polar.one_turn_reduction, POLAR, SCALAR_ANGLE, replace(POLAR, max_angle=100)),
        (polar.int16_quadrant, POLAR, SCALAR_ANGLE),
        (polar.tail_without_reduction, pk.Polar(100_005, 100_005)),
        (polar.taylor_series, POLAR),
        (polar.sine_from_cosine, POLAR),
        (polar.magnitude_of_abs, POLAR, SCALAR_ABS, STRIDED),
        (polar.through_logarithm, POLAR, SCALAR_ABS),
        (polar.small_abs_flushed, POLAR),
        (polar.float16_trig, POLAR),
        (polar.parts_swapped, POLAR),
        (polar.angle_repeated_along_rows, pk.Polar((8, 8), (8, 1))),
        (polar.strides_ignored, STRIDED),
        (polar.tail_unwritten, POLAR, PREALLOCATED),
        (polar.gap_between_cores, pk.Polar((2100, 1024), (1024,))),
        (polar.adds_to_out, PREALLOCATED),
        (polar.ignores_out, PREALLOCATED),
        (polar.reduces_angle_in_place, POLAR),
    ),
    *caches(
        polar.plain,
        ("angle", by_shape, POLAR, PREALLOCATED, SCALAR_ANGLE),
        ("abs", by_address, POLAR, SCALAR_ABS, STRIDED),
        ("angle", by_address_and_version, POLAR),
    ),
    pytest.param(lambda: returns_last_result(polar.plain), [POLAR], id="polar: returns the last result"),
    *bugs(
        indexer,
        ("no causal mask", INDEXER, INDEXER_INT8, INDEXER_HIFLOAT8),
        ("always causal", replace(INDEXER, causal=False)),
        ("mask one too wide", INDEXER, COMPRESSED, INDEXER_FP8, replace(INDEXER, **TND)),
        ("mask one too narrow", INDEXER, INDEXER_DECODE, replace(INDEXER_DECODE, kv_len=4003, ratio=4)),
        ("mask aligned top left", INDEXER),
        ("ratio ignored", COMPRESSED, COMPRESSED_MTP),
        ("residual ignored", COMPRESSED, COMPRESSED_MTP, COMPRESSED_128),
        ("first request's residual", COMPRESSED),
        ("key visible one token early", COMPRESSED, COMPRESSED_128, replace(COMPRESSED_MTP, kv_len=4000)),
        ("key visible one token late", COMPRESSED, COMPRESSED_MTP, COMPRESSED_128),
        ("masked with 0", INDEXER, INDEXER_INT8),
        ("padded with 0", INDEXER_RAGGED),
        ("query lengths ignored", replace(INDEXER, **BSND)),
        ("key length rounded up to a page", INDEXER),
        ("TND key offset forgotten", replace(INDEXER, **TND)),
        ("first request's block table", INDEXER),
        ("pages taken to be in order", INDEXER),
        ("cache slots returned", INDEXER, INDEXER_DECODE),
        ("first token's weights", INDEXER),
        ("no relu", INDEXER),
        ("relu after the weights", INDEXER),
        ("last head dropped", INDEXER, replace(INDEXER_FP8, heads=64)),
        ("last partial tile skipped", INDEXER_DECODE),
        ("dots saturate at 127", INDEXER),
        ("float8 scores", INDEXER),
        ("ranked by integer bits", INDEXER_DECODE),
        ("scores clamped at 0", INDEXER_DECODE, INDEXER_INT8),
        ("half of top-k from each tile", INDEXER_DECODE),
        ("best key lost in the merge", INDEXER),
        ("int8 read as unsigned", INDEXER_INT8),
        ("key scale forgotten", INDEXER_INT8, INDEXER_FP8, INDEXER_HIFLOAT8),
        ("query scale forgotten", INDEXER_INT8, INDEXER_FP8),
        ("one key scale for a page", INDEXER_INT8),
        ("values padded with 0", INDEXER_VALUES),
        ("values in key order", INDEXER_VALUES),
    ),
    *caches(
        indexer,
        ("key", by_address, INDEXER, INDEXER_INT8, INDEXER_VALUES),
        ("key_dequant_scale", by_shape, INDEXER_FP8),
        ("weights", by_shape, INDEXER),
        ("block_table", by_address, INDEXER, INDEXER_DECODE),
    ),
    *bugs(
        attention,
        ("no causal mask", ATTENTION, PREFILL, ATTENTION_INT8, ATTENTION_HIFLOAT8, STATISTICS),
        ("always causal", replace(ATTENTION, causal=False)),
        ("mask one too wide", ATTENTION, NO_ROPE, PREFILL, BLOCKS, replace(ATTENTION_FP8, **TND)),
        ("mask one too narrow", ATTENTION, NO_ROPE, DECODE, BLOCKS, replace(DECODE, heads=1)),
        ("mask aligned top left", ATTENTION),
        ("indices trusted", DECODE, replace(ATTENTION, causal=False, **BSND)),
        ("key length rounded up to a page", DECODE),
        ("hidden keys clamped", ATTENTION),
        ("stops at a hidden key", ATTENTION),
        ("padding is key 0", ATTENTION, NO_ROPE, DECODE, ATTENTION_INT8, SINKS),
        ("padding is a key of zeros", ATTENTION, DECODE),
        ("padding wraps to the last key", DECODE),
        ("last entry dropped", ATTENTION),
        ("first token's indices", ATTENTION, replace(ATTENTION, selection="shared", causal=False)),
        ("block numbers read as positions", BLOCKS),
        ("blocks not trimmed at the edge", BLOCKS),
        ("no max subtracted", ATTENTION, replace(DECODE, heads=1, dtype="float16"), ATTENTION_FP8),
        ("max starts at 0", ATTENTION, DECODE, NO_ROPE),
        ("max taken before the mask", ATTENTION),
        ("masked with -100", ATTENTION),
        ("logits clamped in place of the max", ATTENTION, DECODE),
        ("scale from the head size", ATTENTION),
        ("rope forgotten", ATTENTION),
        ("last 64 values taken for rope", NO_ROPE),
        ("float8 query", ATTENTION, NO_ROPE),
        ("last head of an odd count skipped", replace(ATTENTION, heads=5)),
        ("rows without keys unwritten", ATTENTION_RAGGED, replace(ATTENTION, **BSND)),
        ("TND key offset forgotten", replace(ATTENTION, **TND)),
        ("first request's block table", ATTENTION),
        ("first group's scale", ATTENTION_INT8, ATTENTION_HIFLOAT8),
        ("e4m3 read as e5m2", ATTENTION_FP8),
        ("rope always bfloat16", replace(ATTENTION_INT8, dtype="float16")),
        ("sinks ignored", SINKS),
        ("log-sum-exp as the max", STATISTICS, INT8_STATISTICS),
    ),
    *bugs(
        attention,
        ("output not rescaled", ATTENTION),
        ("max from the first tile only", ATTENTION, DECODE),
        ("masked first tile gives NaN", replace(PREFILL, topk=128)),
        style="online",
    ),
    *caches(
        attention,
        ("key", by_address, ATTENTION, ATTENTION_INT8),
        ("key_rope", by_shape, ATTENTION),
        ("sparse_indices", by_address, DECODE, SINKS),
        ("block_table", by_shape, ATTENTION),
        ("sinks", by_address, SINKS),
    ),
    *pipelines(
        ("indexer has no mask", lambda: pipeline(select=partial(indexer, bug="no causal mask"))),
        ("no max subtracted", lambda: pipeline(attend=partial(attention, bug="no max subtracted"))),
        ("last entry dropped", lambda: pipeline(attend=partial(attention, bug="last entry dropped"))),
        ("indices kept", lambda: pipeline(attend=keeping(attention, "sparse_indices", by_shape))),
        ("attention's keys kept", lambda: pipeline(attend=keeping(attention, "key", by_address))),
    ),
]

INDEXER_CASES = [
    *(INDEXER, INDEXER_DECODE, INDEXER_INT8, INDEXER_FP8, INDEXER_HIFLOAT8),
    *(replace(INDEXER_RAGGED, dtype="float16", **TND), replace(INDEXER, heads=1, causal=False, **BSND)),
    *(COMPRESSED, COMPRESSED_MTP),
]
ATTENTION_CASES = [
    *(NO_ROPE, INT8_STATISTICS),
    *(ATTENTION, PREFILL, BLOCKS, ATTENTION_INT8, ATTENTION_FP8, ATTENTION_HIFLOAT8, STATISTICS),
    *(replace(ATTENTION_RAGGED, dtype="float16", **TND), replace(DECODE, heads=1, causal=False, **BSND)),
]


def styles(kernel, *cases_by_style):
    return [
        pytest.param(
            lambda style=style: partial(kernel, style=style),
            cases,
            id=f"{kernel.__name__}: {style or 'float32'}",
        )
        for style, *cases in cases_by_style
    ]


RIGHT = [
    *functions(
        (polar.plain, POLAR, PREALLOCATED, SCALAR_ABS, SCALAR_ANGLE, STRIDED, pk.Polar((0, 3), (3,))),
        (polar.in_float64, POLAR, pk.Polar((), ())),
        (polar.by_exponential, POLAR),
        (polar.float64_reduction, POLAR),
        (polar.transposed_output, POLAR),
        (polar.taylor_series, replace(POLAR, max_angle=3.2)),
        (polar.int16_quadrant, replace(STRIDED, max_angle=50_000)),
    ),
    *caches(polar.plain, ("angle", by_value, POLAR)),
    *styles(
        indexer,
        (None, *INDEXER_CASES, INDEXER_VALUES),
        ("16-bit", *INDEXER_CASES, INDEXER_VALUES),
        ("bfloat16 ranks", *INDEXER_CASES),
        ("truncated ranks", *INDEXER_CASES),
        ("in key order", INDEXER, INDEXER_VALUES),
    ),
    *caches(indexer, ("block_table", by_value, INDEXER)),
    *styles(
        attention,
        (None, *ATTENTION_CASES, SINKS),
        ("16-bit weights", *ATTENTION_CASES, SINKS),
        ("16-bit", *ATTENTION_CASES, SINKS),
        ("16-bit, scaled first", *ATTENTION_CASES, SINKS),
        ("online", *ATTENTION_CASES),
    ),
    *caches(attention, ("key", by_value, ATTENTION)),
    *pipelines(
        ("float32", pipeline),
        ("16-bit", lambda: pipeline(partial(indexer, style="16-bit"), partial(attention, style="16-bit"))),
        (
            "online",
            lambda: pipeline(partial(indexer, style="in key order"), partial(attention, style="online")),
        ),
    ),
]


@pytest.mark.parametrize(("make_kernel", "cases"), BUGGY)
def test_a_bug_is_caught(make_kernel, cases):
    for case in cases:
        for seed in SEEDS:
            with pytest.raises(pk.Mismatch, match=r"on the (timed|hard) inputs"):
                load(case, seed).check(make_kernel())
                pytest.fail(f"passed on {case} with seed {seed}")


@pytest.mark.parametrize(("make_kernel", "cases"), RIGHT)
def test_a_right_kernel_passes(make_kernel, cases):
    for case in cases:
        for seed in SEEDS:
            loaded, kernel = load(case, seed), make_kernel()
            assert loaded.check(kernel) < 0.1, (case, seed)
            loaded.check_timed(kernel(**loaded.inputs))
