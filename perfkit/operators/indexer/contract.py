"""The indexers' arguments and rules, in the vendor's order of checking."""

from collections.abc import Collection

import torch

from perfkit.chips import Family
from perfkit.core.rules import Arguments, Operator, Rules
from perfkit.errors import is_among
from perfkit.operators.batch.contract import LayoutRules, check_declared_dtype
from perfkit.operators.batch.layout import CAUSAL, QUERY_LENGTHS, WINDOW_ARGUMENTS, KeyNames
from perfkit.operators.batch.quant import HALF_DTYPES, QUANT_OF
from perfkit.operators.indexer.cann_names import from_cann_names

NAMES = KeyNames("layout_key", "actual_seq_lengths_key", "cmp_ratio", "cmp_residual_k")
HEAD_DIM = 128

# On A2 and A3, and on a 950.
_HEADS = range(1, 65), (8, 16, 24, 32, 64)
_HEADS_WITH_RATIO = (64,), range(1, 65)
_TOPK = range(1, 2049)
_LARGE_TOPK = range(3072, 8193, 1024)
# For each 8-bit dtype: the weights' dtypes, and the scales' dtype that goes with each.
_SCALE_DTYPES = {
    torch.int8: {torch.float16: torch.float16},
    torch.float8_e4m3fn: {torch.bfloat16: torch.float32, torch.float16: torch.float16},
    torch.uint8: {torch.bfloat16: torch.float32},
}
_DEFAULTS = {**NAMES.defaults, "sparse_count": 2048, NAMES.ratio: None, NAMES.residuals: None}


def is_compressed(arguments: Arguments) -> bool:
    return not is_among(arguments.get(NAMES.ratio), (None, 1))


def needs_transformer_ops(arguments: Arguments) -> bool:
    """Return whether a call has a ratio above 1, or a ratio of 1 and weights that torch_npu's QLI refuses."""
    if is_compressed(arguments):
        return True
    has_float32_weights = getattr(arguments["weights"], "dtype", None) == torch.float32
    return arguments.get(NAMES.ratio) is not None and "key_quant_mode" in arguments and has_float32_weights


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

    _check_sizes(rules, layout, *_HEADS)
    _check_compression(rules)
    layout.strides("key")
    if rules.check_contents:
        layout.contents()


def _check_quantised(rules: Rules) -> None:
    """With a ratio, the limits are those of cann_ops_transformer's indexer, which is another kernel."""
    layout = LayoutRules(rules, NAMES)
    has_ratio = needs_transformer_ops(rules.arguments)
    rules.attribute("sparse_count", _TOPK, on_950=range(1, 8193) if has_ratio else None)
    if has_ratio and not layout.paged:
        key_layout = rules.arguments[NAMES.layout]
        reason = f"expected 'PA_BSND' with compressed keys, got {key_layout!r}"
        rules.rule_out(NAMES.layout, key_layout, {Family.A2_A3: reason})
    layout.mask()
    rules.attribute("query_quant_mode", (0,))
    rules.attribute("key_quant_mode", (0,))

    rules.dtype("query", (torch.int8,), on_950=QUANT_OF)
    dtype = rules.tensor("query").dtype
    rules.dtype("key", (dtype,))
    check_declared_dtype(rules, "query")
    check_declared_dtype(rules, "key")
    topk = rules.arguments["sparse_count"]
    if dtype == torch.uint8 and topk != 2048 and not has_ratio:
        rules.fail("sparse_count", topk, f"expected 2048 with hifloat8, got {topk}")
    scale_dtypes = (
        {torch.float32: torch.float32} if has_ratio and dtype != torch.int8 else _SCALE_DTYPES[dtype]
    )
    rules.dtype("weights", scale_dtypes)
    scale_dtype = scale_dtypes[rules.tensor("weights").dtype]
    rules.dtype("query_dequant_scale", (scale_dtype,))
    rules.dtype("key_dequant_scale", (scale_dtype,))

    _check_sizes(rules, layout, *(_HEADS_WITH_RATIO if has_ratio else _HEADS))
    _check_compression(rules)
    rules.shape("query_dequant_scale", rules.shape_of("query")[:-1])
    rules.shape("key_dequant_scale", rules.shape_of("key")[:-1])
    layout.strides("key")
    layout.strides("key_dequant_scale")
    if rules.check_contents:
        layout.contents()


def _check_compression(rules: Rules) -> None:
    arguments, name = rules.arguments, NAMES.residuals
    ratio = arguments[NAMES.ratio]
    if ratio is not None:
        rules.attribute(NAMES.ratio, [2**power for power in range(8)], on_950=range(1, 129))
    if not (is_compressed(arguments) and arguments["sparse_mode"] == CAUSAL):
        rules.absent(name, "unless cmp_ratio is above 1 and sparse_mode is 3")
        return
    rules.present(name, f"of each request's tokens modulo {ratio}, since sparse_mode is 3")
    rules.dtype(name, (torch.int32,))
    rules.shape(name, rules.shape_of(QUERY_LENGTHS if arguments["layout_query"] == "TND" else "query")[:1])
    if rules.check_contents:
        for entry, residual in enumerate(rules.tensor(name).tolist()):
            if not 0 <= residual < ratio:
                rules.fail(name, residual, f"expected 0 to {ratio - 1}, got {residual} at entry {entry}")


def _check_sizes(
    rules: Rules, layout: LayoutRules, heads: Collection[int], heads_on_950: Collection[int]
) -> None:
    layout.optional_inputs()
    layout.ranks()
    layout.key_heads()
    rules.size("query", -2, "head count", heads, on_950=heads_on_950)
    rules.size("query", -1, "head size", (HEAD_DIM,))
    rules.size("key", -1, "head size", (HEAD_DIM,))
    layout.page_size()
    layout.request_counts()
    rules.shape("weights", rules.shape_of("query")[:-1])


class _QuantIndexer(Operator):
    def completed(self, arguments: Arguments) -> Arguments:
        return super().completed(from_cann_names(arguments) if "q" in arguments else arguments)


INDEXER = Operator(
    "lightning_indexer",
    ("query", "key", "weights"),
    {**_DEFAULTS, "return_value": False},
    _check_16_bit,
    WINDOW_ARGUMENTS,
)
QUANT_INDEXER = _QuantIndexer(
    "quant_lightning_indexer",
    (*INDEXER.required, "query_dequant_scale", "key_dequant_scale", "query_quant_mode", "key_quant_mode"),
    {**_DEFAULTS, "query_dtype": None, "key_dtype": None},
    _check_quantised,
    WINDOW_ARGUMENTS,
    other_kernel_types=("QuantLightningIndexerV2",),
)


def indexer_of(arguments: Arguments) -> Operator:
    return QUANT_INDEXER if "key_quant_mode" in arguments else INDEXER
