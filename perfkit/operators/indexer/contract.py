"""The indexers' arguments and rules, in the vendor's order of checking."""

import torch

from perfkit.core.rules import Arguments, Operator, Rules
from perfkit.errors import is_among
from perfkit.operators.batch.contract import LayoutRules, check_declared_dtype
from perfkit.operators.batch.layout import WINDOW_ARGUMENTS, KeyNames
from perfkit.operators.batch.quant import HALF_DTYPES, QUANT_OF

NAMES = KeyNames("layout_key", "actual_seq_lengths_key")
HEAD_DIM = 128

_TOPK = range(1, 2049)
_LARGE_TOPK = range(3072, 8193, 1024)
# For each 8-bit dtype: the weights' dtypes, and the scales' dtype that goes with each.
_SCALE_DTYPES = {
    torch.int8: {torch.float16: torch.float16},
    torch.float8_e4m3fn: {torch.bfloat16: torch.float32, torch.float16: torch.float16},
    torch.uint8: {torch.bfloat16: torch.float32},
}


def _check_16_bit(rules: Rules) -> None:
    layout = LayoutRules(rules, NAMES)
    topk = rules.arguments["sparse_count"]
    if not (is_among(topk, _TOPK) or is_among(topk, _LARGE_TOPK)):
        reason = f"expected 1 to 2048, or a multiple of 1024 up to 8192, got {topk!r}"
        rules.fail("sparse_count", topk, reason)
    layout.mask()
    rules.attribute("return_value", (False, True))
    if layout.paged and rules.arguments["return_value"]:
        rules.fail("return_value", True, "expected False for the key layout PA_BSND, got True")

    rules.dtype("query", HALF_DTYPES)
    dtype = rules.tensor("query").dtype
    rules.dtype("key", (dtype,))
    rules.dtype("weights", (dtype, torch.float32), on_950=(dtype,))

    _check_sizes(rules, layout)
    layout.strides("key")
    if rules.check_contents:
        layout.contents()


def _check_quantised(rules: Rules) -> None:
    layout = LayoutRules(rules, NAMES)
    rules.attribute("sparse_count", _TOPK)
    layout.mask()
    rules.attribute("query_quant_mode", (0,))
    rules.attribute("key_quant_mode", (0,))

    rules.dtype("query", (torch.int8,), on_950=QUANT_OF)
    dtype = rules.tensor("query").dtype
    rules.dtype("key", (dtype,))
    check_declared_dtype(rules, "query")
    check_declared_dtype(rules, "key")
    topk = rules.arguments["sparse_count"]
    if dtype == torch.uint8 and topk != 2048:
        rules.fail("sparse_count", topk, f"expected 2048 with hifloat8, got {topk}")
    rules.dtype("weights", _SCALE_DTYPES[dtype])
    scale_dtype = _SCALE_DTYPES[dtype][rules.tensor("weights").dtype]
    rules.dtype("query_dequant_scale", (scale_dtype,))
    rules.dtype("key_dequant_scale", (scale_dtype,))

    _check_sizes(rules, layout)
    rules.shape("query_dequant_scale", rules.shape_of("query")[:-1])
    rules.shape("key_dequant_scale", rules.shape_of("key")[:-1])
    layout.strides("key")
    layout.strides("key_dequant_scale")
    if rules.check_contents:
        layout.contents()


def _check_sizes(rules: Rules, layout: LayoutRules) -> None:
    layout.optional_inputs()
    layout.ranks()
    layout.key_heads()
    rules.size("query", -2, "head count", range(1, 65), on_950=(8, 16, 24, 32, 64))
    rules.size("query", -1, "head size", (HEAD_DIM,))
    rules.size("key", -1, "head size", (HEAD_DIM,))
    layout.page_size()
    layout.request_counts()
    rules.shape("weights", rules.shape_of("query")[:-1])


INDEXER = Operator(
    "lightning_indexer",
    ("query", "key", "weights"),
    {**NAMES.defaults, "sparse_count": 2048, "return_value": False},
    _check_16_bit,
    WINDOW_ARGUMENTS,
)
QUANT_INDEXER = Operator(
    "quant_lightning_indexer",
    (*INDEXER.required, "query_dequant_scale", "key_dequant_scale", "query_quant_mode", "key_quant_mode"),
    {**NAMES.defaults, "sparse_count": 2048, "query_dtype": None, "key_dtype": None},
    _check_quantised,
    WINDOW_ARGUMENTS,
)


def indexer_of(arguments: Arguments) -> Operator:
    return QUANT_INDEXER if "key_quant_mode" in arguments else INDEXER
