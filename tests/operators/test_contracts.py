"""Each rule must blame the right argument, and show that argument's own value."""

import inspect
import pickle

import pytest
import torch

import perfkit as pk
from perfkit.core.registry import built_in_case_types

A2, A5 = "Ascend910B4", "Ascend950PR_9589"
f16, bf16, f32, i64 = torch.float16, torch.bfloat16, torch.float32, torch.int64
SIZES = {"q_len": (2, 3), "kv_len": (40, 20), "heads": 8, "topk": 6, "page_size": 16}
KINDS = {
    "li": (pk.Indexer, None),
    "qli": (pk.Indexer, "int8"),
    "sfa": (pk.SparseAttention, None),
    "qsfa": (pk.SparseAttention, "int8"),
}
BSND = {"layout_query": "BSND", "layout_kv": "BSND"}
TND = {"layout_kv": "TND"}
Q_LENS = "actual_seq_lengths_query"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def cast(dtype):
    return lambda tensor: torch.zeros(tensor.shape, dtype=dtype)


def resize(axis, size):
    def change(tensor):
        shape = list(tensor.shape)
        shape[axis] = size
        return tensor.new_zeros(shape)

    return change


def put(index, value):
    def change(tensor):
        tensor = tensor.clone()
        tensor[index] = value
        return tensor

    return change


def gappy(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def call(kind, fields, changes, **options):
    """Run a small valid case with some arguments changed. K_LENS and K_LAYOUT stand for the key side's."""
    case_type, quant = KINDS[kind]
    case = case_type(**{**SIZES, "quant": quant, **fields})
    inputs = case.inputs()
    for name, change in changes.items():
        name = public(kind, name)
        inputs[name] = change(inputs[name]) if callable(change) else change
    return case, inputs, lambda: getattr(pk.ops, case.op)(**inputs, **options)


def public(kind, name):
    suffix = "key" if "li" in kind else "kv"
    return {"K_LENS": f"actual_seq_lengths_{suffix}", "K_LAYOUT": f"layout_{suffix}"}.get(name, name)


SHAPE, DTYPE, STRIDES, ITSELF = (
    (lambda t: tuple(t.shape)),
    (lambda t: t.dtype),
    torch.Tensor.stride,
    lambda v: v,
)

# case fields, changed arguments, the argument to blame, its reported value, words of the reason, chip
SHARED_RULES = [
    ({}, {"query": resize(0, 0)}, "query", SHAPE, "size 0", None),
    ({}, {"key": resize(0, 0)}, "key", SHAPE, "size 0", None),
    ({}, {"query": None}, "query", None, "torch.Tensor", None),
    ({}, {"query": lambda t: t[None]}, "query", SHAPE, "rank 3, got 4", None),
    ({}, {"key": lambda t: t[0]}, "key", SHAPE, "rank 4, got 3", None),
    ({}, {"key": lambda t: t.to("meta")}, "key", torch.device("meta"), "on cpu", None),
    ({}, {"layout_query": "PA_BSND"}, "layout_query", ITSELF, "'BSND' or 'TND'", None),
    ({}, {"K_LAYOUT": "PA_BBND"}, "K_LAYOUT", ITSELF, "'PA_BSND'", None),
    ({}, {"K_LAYOUT": "BSND"}, "K_LAYOUT", ITSELF, "query's layout", None),
    ({}, {"sparse_mode": 1}, "sparse_mode", 1, "0 or 3, got 1", None),
    ({}, {"sparse_mode": False}, "sparse_mode", False, "0 or 3", None),
    ({}, {"pre_tokens": 5}, "pre_tokens", 5, str(2**63 - 1), None),
    ({}, {"next_tokens": 0}, "next_tokens", 0, str(2**63 - 1), None),
    ({}, {"key": resize(2, 2)}, "key", SHAPE, "head count 1, got 2", None),
    ({}, {"query": resize(-1, 100)}, "query", SHAPE, "head size", None),
    ({}, {"key": resize(-1, 100)}, "key", SHAPE, "got 100", None),
    ({}, {"key": cast(f32)}, "key", f32, "got torch.float32", None),
    ({}, {"query": cast(f32)}, "query", f32, "got torch.float32", None),
    ({"page_size": 24}, {}, "key", SHAPE, "page size 16 to 1024 in steps of 16, got 24", None),
    ({"page_size": 2048}, {}, "key", SHAPE, "got 2048", None),
    ({}, {Q_LENS: None}, Q_LENS, None, "TND", None),
    ({}, {"K_LENS": None}, "K_LENS", None, "PA_BSND", None),
    (TND, {"K_LENS": None}, "K_LENS", None, "TND", None),
    ({}, {"block_table": None}, "block_table", None, "PA_BSND", None),
    (TND, {"block_table": ints([0], [1])}, "block_table", SHAPE, "expected None", None),
    ({}, {Q_LENS: cast(i64)}, Q_LENS, i64, "torch.int32", None),
    ({}, {"K_LENS": cast(f32)}, "K_LENS", f32, "torch.int32", None),
    ({}, {"K_LENS": [40, 20]}, "K_LENS", [40, 20], "got list", None),
    ({}, {"block_table": cast(i64)}, "block_table", i64, "torch.int32", None),
    ({}, {"block_table": lambda t: t[0]}, "block_table", SHAPE, "rank 2, got 1", None),
    ({}, {"block_table": resize(1, 0)}, "block_table", SHAPE, "size 0", None),
    ({}, {"block_table": resize(0, 3)}, "block_table", SHAPE, "expected 2 on axis 0", None),
    ({}, {"K_LENS": ints(40)}, "K_LENS", SHAPE, "expected 2 on axis 0", None),
    (BSND, {Q_LENS: ints(1, 1, 1)}, Q_LENS, SHAPE, "expected 2 on axis 0", None),
    (BSND, {"key": resize(0, 3)}, "key", SHAPE, "expected 2 on axis 0", None),
    ({}, {"key": gappy}, "key", STRIDES, "contiguous", A5),
    # Contents, which the vendor does not check.
    ({}, {"block_table": put((1, 1), 5)}, "block_table", 5, "0 to 4 at [1, 1]", None),
    ({}, {"block_table": put((0, 2), -1)}, "block_table", -1, "in use", None),
    ({}, {"K_LENS": ints(40, -3)}, "K_LENS", -3, "negative", None),
    ({}, {"K_LENS": ints(49, 20)}, "K_LENS", 49, "at most the 48", None),
    ({}, {Q_LENS: ints(2, 6)}, Q_LENS, 6, "at most the 5", None),
    ({}, {Q_LENS: ints(4, 3)}, Q_LENS, 3, "never fall", None),
    (TND, {"K_LENS": ints(40, 20)}, "K_LENS", 20, "never fall", None),
    (TND, {"K_LENS": ints(40, 61)}, "K_LENS", 61, "at most the 60", None),
    (BSND, {Q_LENS: ints(2, 4)}, Q_LENS, 4, "at most the 3", None),
    (BSND, {Q_LENS: ints(-1, 3)}, Q_LENS, -1, "negative", None),
    (BSND, {"K_LENS": ints(41, 20)}, "K_LENS", 41, "at most the 40", None),
    ({}, {Q_LENS: ints(0, 2, 5)}, Q_LENS, [0, 2, 5], "B+1", None),
    ({}, {"K_LENS": ints(0, 40, 60)}, "K_LENS", [0, 40, 60], "B+1", None),
    ({}, {Q_LENS: ints(0, 2, 5), "K_LENS": ints(0, 40, 60)}, Q_LENS, [0, 2, 5], "B+1", None),
    (TND, {Q_LENS: ints(0, 2, 5)}, Q_LENS, [0, 2, 5], "B+1", None),
    (TND, {"K_LENS": ints(0, 40, 60)}, "K_LENS", [0, 40, 60], "B+1", None),
]
INDEXER_RULES = [
    ({"heads": 65}, {}, "query", SHAPE, "head count", None),
    ({"heads": 4}, {}, "query", SHAPE, "8, 16, 24, 32 or 64, got 4", A5),
    ({}, {"weights": resize(-1, 4)}, "weights", SHAPE, "(5, 8), got (5, 4)", None),
    ({}, {"sparse_count": 0}, "sparse_count", 0, "1 to 2048", None),
    ({}, {"sparse_count": 2049}, "sparse_count", 2049, "1 to 2048", None),
    ({}, {"sparse_count": 4.0}, "sparse_count", 4.0, "1 to 2048", None),
]
ATTENTION_RULES = [
    ({}, {"attention_mode": 0}, "attention_mode", 0, "expected 2, got 0", None),
    ({}, {"value": cast(f32)}, "value", f32, "got torch.float32", None),
    ({}, {"scale_value": "1"}, "scale_value", "1", "number", None),
    ({}, {"sparse_indices": cast(i64)}, "sparse_indices", i64, "torch.int32", None),
    ({}, {"sparse_indices": resize(-1, 0)}, "sparse_indices", SHAPE, "size 0", None),
    ({}, {"sparse_indices": resize(0, 4)}, "sparse_indices", SHAPE, "(5, 1, 6)", None),
    ({}, {"sparse_indices": put((1, 0, 2), -7)}, "sparse_indices", -7, "row 1", None),
    ({"heads": 48}, {}, "query", SHAPE, "head count", A2),
    ({"heads": 256}, {}, "query", SHAPE, "head count", None),
    ({}, {"sparse_block_size": 3}, "sparse_block_size", 3, "got 3", None),
    ({"block_size": 2}, {}, "sparse_block_size", 2, "on 950, expected 1, got 2", A5),
    ({}, {"sinks": torch.zeros(8)}, "sinks", SHAPE, "on A2/A3, expected None", A2),
    ({}, {"sinks": torch.zeros(8, dtype=f16)}, "sinks", f16, "torch.float32", None),
    ({}, {"sinks": torch.zeros(7)}, "sinks", SHAPE, "(8,), got (7,)", None),
    # Each family accepts one of the two, and neither the whole call.
    ({"block_size": 2}, {"sinks": torch.zeros(8)}, "sinks", SHAPE, "ruled out by sparse_block_size", None),
]
FP8, HIF8 = {"quant": "fp8"}, {"quant": "hifloat8", "topk": 2048}
RULES = {
    "li": [
        *INDEXER_RULES,
        ({}, {"key": cast(f16)}, "key", f16, "torch.bfloat16", None),
        ({}, {"weights": cast(f16)}, "weights", f16, "got torch.float16", None),
        ({}, {"weights": cast(f32)}, "weights", f32, "on 950", A5),
        ({}, {"sparse_count": 9216}, "sparse_count", 9216, "8192", None),
        ({}, {"return_value": True}, "return_value", True, "PA_BSND", None),
    ],
    "qli": [
        *INDEXER_RULES,
        ({}, {"sparse_count": 3072}, "sparse_count", 3072, "1 to 2048", None),
        ({}, {"query_quant_mode": 1}, "query_quant_mode", 1, "expected 0", None),
        ({}, {"key_quant_mode": 2}, "key_quant_mode", 2, "expected 0", None),
        ({}, {"weights": cast(bf16)}, "weights", bf16, "torch.float16", None),
        ({}, {"query_dequant_scale": cast(f32)}, "query_dequant_scale", f32, "torch.float16", None),
        (FP8, {"key_dequant_scale": cast(f16)}, "key_dequant_scale", f16, "torch.float32", None),
        ({}, {"query_dequant_scale": resize(0, 4)}, "query_dequant_scale", SHAPE, "(5, 8)", None),
        ({}, {"key_dequant_scale": resize(0, 4)}, "key_dequant_scale", SHAPE, "(5, 16, 1)", None),
        ({}, {"key_dequant_scale": gappy}, "key_dequant_scale", STRIDES, "contiguous", A5),
        (FP8, {}, "query", DTYPE, "on A2/A3, expected dtype torch.int8", A2),
        ({}, {"query_dtype": torch.int8}, "query_dtype", torch.int8, "hifloat8", None),
        (HIF8, {"key_dtype": None}, "key_dtype", None, "hifloat8", None),
        (HIF8, {"sparse_count": 64}, "sparse_count", 64, "2048", None),
    ],
    "sfa": [
        *ATTENTION_RULES,
        ({}, {"query_rope": None}, "query_rope", None, "expected a tensor", None),
        ({}, {"key_rope": None}, "key_rope", None, "expected a tensor", None),
        ({}, {"query_rope": cast(f16)}, "query_rope", f16, "torch.bfloat16", None),
        ({}, {"key_rope": resize(-1, 32)}, "key_rope", SHAPE, "(5, 16, 1, 64)", None),
        ({}, {"query_rope": resize(1, 4)}, "query_rope", SHAPE, "(5, 8, 64)", None),
        ({}, {"value": resize(-1, 256)}, "value", SHAPE, "512", None),
        ({}, {"value": torch.neg}, "value", SHAPE, "the key tensor", None),
        ({"block_size": 32}, {}, "sparse_block_size", 32, "divisor of the page size 16", None),
        ({}, {"return_softmax_lse": 1}, "return_softmax_lse", 1, "False or True", None),
    ],
    "qsfa": [
        *ATTENTION_RULES,
        *(
            ({}, {name: 7}, name, 7, "got 7", None)
            for name in (
                "key_quant_mode",
                "value_quant_mode",
                "quant_scale_repo_mode",
                "tile_size",
                "rope_head_dim",
            )
        ),
        ({"heads": 24}, {}, "query", SHAPE, "got 24", None),
        ({**TND, "block_size": 32}, {}, "sparse_block_size", 32, "1, 2, 4, 8 or 16", None),
        ({}, {"key_dequant_scale": torch.ones(3)}, "key_dequant_scale", SHAPE, "expected None", None),
        ({}, {"value_dequant_scale": torch.ones(4)}, "value_dequant_scale", SHAPE, "expected None", None),
        (FP8, {}, "key", DTYPE, "torch.int8", A2),
        (HIF8, {"value_dtype": None}, "value_dtype", None, "hifloat8", None),
        ({"quant": "hifloat8"}, {}, "sparse_indices", SHAPE, "2048, got 6", None),
    ],
}
BROKEN = [
    pytest.param(kind, *rule, id=f"{kind}-{rule[2]}-{number}")
    for kind in KINDS
    for number, rule in enumerate([*SHARED_RULES, *RULES[kind]])
]


@pytest.mark.parametrize(("kind", "fields", "changes", "blamed", "value", "words", "soc"), BROKEN)
def test_a_broken_rule_names_its_argument_and_value(kind, fields, changes, blamed, value, words, soc):
    case, inputs, run = call(kind, fields, changes, soc=soc)
    with pytest.raises(pk.ContractError) as caught:
        run()
    error, blamed = caught.value, public(kind, blamed)
    assert (error.op, error.argument) == (case.op, blamed)
    assert error.value == (value(inputs[blamed]) if callable(value) else value)
    assert words in error.reason
    assert all(part in str(error) for part in (case.op, blamed, repr(error.value), error.reason))
    if soc:
        case, inputs, run = call(kind, fields, changes)
        case.check(inputs, run())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({"q_len": (0, 2, 3), "kv_len": (0, 40, 20), **TND}, {}),
        ({"q_len": (0, 5)}, {}),
        ({}, {"block_table": put((1, 2), 999)}),
        ({}, {"block_table": put((1, 2), -1)}),
        ({}, {Q_LENS: ints(2, 4)}),
        ({}, {"key": lambda t: torch.stack([t, t], 1)[:, 0]}),
    ],
    ids=["leading zeros", "leading zero", "unused page", "unused -1", "spare rows", "strided pages"],
)
@pytest.mark.parametrize("soc", [A2, A5])
def test_legal_oddities_give_the_right_result(kind, fields, changes, soc):
    case, inputs, run = call(kind, fields, changes, soc=soc)
    assert case.check(inputs, run()) < 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_unchecked_contents_still_cannot_read_outside_the_cache(kind):
    *_, run = call(kind, {}, {"block_table": lambda t: t + 10**6}, check_contents=False)
    with pytest.raises(IndexError):
        run()


@pytest.mark.parametrize(
    ("changes", "blamed", "value"),
    [
        ({"abs": torch.ones(3, 5, dtype=torch.float64)}, "abs", torch.float64),
        ({"angle": torch.ones(5, dtype=bf16)}, "angle", bf16),
        ({"angle": 0.5}, "angle", 0.5),
        ({"out": torch.ones(3, 5)}, "out", f32),
        ({"abs": torch.ones((1,) * 9)}, "abs", (1,) * 9),
        ({"angle": torch.ones((1,) * 9)}, "angle", (1,) * 9),
        ({"angle": torch.ones(4, 5)}, "angle", (4, 5)),
        ({"out": torch.ones(1, 3, 5, dtype=torch.complex64)}, "out", (1, 3, 5)),
        ({"out": torch.ones(5, dtype=torch.complex64).expand(3, 5)}, "out", (0, 1)),
        ({"soc": "Ascend310P3"}, "soc", "Ascend310P3"),
        ({"variant": "smid"}, "variant", "smid"),
        ({"variant": pk.Variant("simd", threads=4)}, "threads", 4),
        ({"variant": pk.Variant("vendor", tile=4)}, "tile", 4),
        ({"variant": pk.Variant("simd", tile=0)}, "tile", 0),
        ({"variant": pk.Variant("simd", tile=True)}, "tile", True),
        ({"variant": pk.Variant("simd", reuse_trig="no")}, "reuse_trig", "no"),
        ({"variant": pk.Variant("simt", cores=10**6)}, "cores", 10**6),
    ],
)
def test_polar_rules(changes, blamed, value):
    with pytest.raises(pk.ContractError) as caught:
        pk.ops.polar(**{"abs": torch.ones(3, 5), "angle": torch.ones(5), **changes})
    assert (caught.value.op, caught.value.argument, caught.value.value) == ("polar", blamed, value)


@pytest.mark.parametrize(
    ("variant", "choices"),
    [
        ("smid", "'reference', 'vendor', 'simd' or 'simt'"),
        (pk.Variant("simd", size=1), "cores, tile, reuse_trig"),
        (pk.Variant("simt", threads=4096), "1 to 2048"),
    ],
)
def test_variant_errors_list_the_choices(variant, choices):
    with pytest.raises(pk.ContractError, match=choices):
        pk.ops.polar(torch.ones(1), torch.ones(1), variant=variant)


def test_the_error_is_a_value_error_that_can_cross_processes():
    error = pickle.loads(pickle.dumps(pk.ContractError("polar", "abs", (1, 2), "why")))
    assert isinstance(error, ValueError)
    assert (error.op, error.argument, error.value, error.reason) == ("polar", "abs", (1, 2), "why")


@pytest.mark.parametrize("op", pk.ops.__all__)
def test_contract_defaults_are_the_signatures(op):
    (operator,) = (
        operator
        for case_type in built_in_case_types()
        for operator in case_type.operators
        if operator.name == op
    )
    *parameters, _variant, _soc, _check = inspect.signature(getattr(pk.ops, op)).parameters.values()
    assert operator.required == tuple(p.name for p in parameters if p.default is p.empty)
    assert operator.defaults == {p.name: p.default for p in parameters if p.default is not p.empty}
