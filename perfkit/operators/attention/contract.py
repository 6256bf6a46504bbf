"""The attention operators' arguments and rules, in the vendor's order of checking.

They include the forms that only vllm-ascend's builds have, which `vendor.py` refuses.
"""

import math
from collections.abc import Callable

import torch

from perfkit.chips import Family
from perfkit.core.rules import Arguments, Operator, Rules
from perfkit.core.tensors import same_view
from perfkit.errors import is_real
from perfkit.operators.attention.reference import NAMES, AttentionCall
from perfkit.operators.batch.contract import LayoutRules, check_declared_dtype
from perfkit.operators.batch.layout import WINDOW_ARGUMENTS
from perfkit.operators.batch.quant import (
    HALF_DTYPES,
    LATENT_DIM,
    PACKED_BYTES,
    QUANT_OF,
    ROPE_DIM,
    SCALE_GROUP,
)

ABSORBED_MLA = 2
QUANT_ATTRIBUTES = {
    "key_quant_mode": 2,
    "value_quant_mode": 2,
    "quant_scale_repo_mode": 1,
    "tile_size": SCALE_GROUP,
    "rope_head_dim": ROPE_DIM,
}
POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)


def _check_16_bit(rules: Rules) -> None:
    layout = _check_each_argument(rules)
    dtype = rules.tensor("query").dtype
    rules.dtype("key", (dtype,))
    rules.dtype("value", (dtype,))
    rules.attribute("sparse_block_size", POWERS_OF_TWO, on_950=(1,))

    layout.optional_inputs()
    ropes = {"query_rope": "query", "key_rope": "key"}
    if all(rules.arguments[name] is None for name in ropes):
        ropes = {}
    for name in ropes:
        rules.present(name, "beside the other rope tensor")
        rules.dtype(name, (dtype,))

    rules.size("query", -2, "head count", POWERS_OF_TWO, on_950=range(1, 129))
    rules.size("query", -1, "head size", (LATENT_DIM,))
    rules.size("key", -1, "head size", (LATENT_DIM,))

    _check_combinations(rules, layout)
    rules.shape("value", rules.shape_of("key"))
    for name, latent in ropes.items():
        rules.shape(name, (*rules.shape_of(latent)[:-1], ROPE_DIM))
    if rules.check_contents:
        _check_contents(rules, layout)
        check_value_is_key(rules, AttentionCall)


def _check_quantised(rules: Rules) -> None:
    layout = _check_each_argument(rules)
    rules.dtype("key", (torch.int8,), on_950=QUANT_OF)
    dtype = rules.tensor("key").dtype
    rules.dtype("value", (dtype,))
    check_declared_dtype(rules, "key")
    check_declared_dtype(rules, "value")
    rules.attribute("sparse_block_size", (1, 2, 4, 8, 16), on_950=(1,))

    layout.optional_inputs()
    rules.absent("key_dequant_scale", "since scales are packed in the key rows")
    rules.absent("value_dequant_scale", "since scales are packed in the key rows")

    rules.size("query", -2, "head count", POWERS_OF_TWO, on_950=sorted((*POWERS_OF_TWO, 48)))
    rules.size("query", -1, "head size", (LATENT_DIM + ROPE_DIM,))
    rules.size("key", -1, "packed row size", (PACKED_BYTES,))
    for name, value in QUANT_ATTRIBUTES.items():
        rules.attribute(name, (value,))
    if dtype == torch.uint8:
        rules.size("sparse_indices", -1, "hifloat8's top-k of", (2048,))

    _check_combinations(rules, layout)
    if rules.check_contents:
        _check_contents(rules, layout)


def _check_each_argument(rules: Rules) -> LayoutRules:
    layout = LayoutRules(rules, NAMES)
    layout.ranks()
    rules.dtype("query", HALF_DTYPES)
    rules.dtype("sparse_indices", (torch.int32,))
    rules.rank("sparse_indices", (rules.tensor("query").ndim,))
    rules.not_empty("sparse_indices")
    layout.mask()
    check_scale(rules, "scale_value")
    rules.attribute("return_softmax_lse", (False, True))
    return layout


def check_scale(rules: Rules, name: str) -> None:
    scale = rules.arguments[name]
    if not (is_real(scale) and math.isfinite(scale)):
        rules.fail(name, scale, f"expected a finite number, got {scale!r}")


def _check_combinations(rules: Rules, layout: LayoutRules) -> None:
    rules.attribute("attention_mode", (ABSORBED_MLA,))
    layout.key_heads()
    layout.page_size()
    block_size, page_size = rules.arguments["sparse_block_size"], rules.shape_of("key")[1]
    if layout.paged and page_size % block_size:
        reason = f"expected a divisor of the page size {page_size}, got {block_size}"
        rules.fail("sparse_block_size", block_size, reason)
    *query_dims, heads, _ = rules.shape_of("query")
    if rules.arguments["sinks"] is not None:
        shape = rules.shape_of("sinks")
        rules.rule_out("sinks", shape, {Family.A2_A3: f"expected None, got a tensor of shape {shape}"})
        rules.dtype("sinks", (torch.float32,))
        rules.shape("sinks", (heads,))
    layout.request_counts()
    rules.shape("sparse_indices", (*query_dims, 1, rules.shape_of("sparse_indices")[-1]))
    layout.strides("key")


def _check_contents(rules: Rules, layout: LayoutRules) -> None:
    layout.contents()
    if rules.tensor("sparse_indices").min() >= -1:
        return
    # Padding may hold any value, so only the entries that would be read are checked.
    call = AttentionCall(rules.arguments)
    for request, row in call.batch.seeing_rows():
        entries = call.entries(request, row)
        negative = entries[entries < 0]
        if len(negative) and (entry := int(negative[0])) != -1:
            reason = f"expected a position, or -1 to end the row, got {entry} in query row {row}"
            rules.fail("sparse_indices", entry, reason)


def check_value_is_key(rules: Rules, call_of: Callable[[Arguments], AttentionCall]) -> None:
    """Refuse a `value` that differs from `key`, since only some implementations read `value`."""
    key, value = rules.tensor("key").view(torch.int16), rules.tensor("value").view(torch.int16)
    if same_view(key, value) or torch.equal(key, value):
        return
    call = call_of(rules.arguments)
    differs = (key != value).any(-1).reshape(call.key.shape[:2])
    for request, row in call.batch.seeing_rows():
        positions = call.selected(request, row)
        differing = positions[differs[call.batch.locate(request, positions)]]
        if len(differing):
            reason = (
                "expected the key tensor, since absorbed MLA takes its values from it, "
                f"got other values at position {int(differing[0])} of request {request.number}"
            )
            rules.fail("value", rules.shape_of("value"), reason)


_DEFAULTS = {
    **NAMES.defaults,
    "sparse_block_size": 1,
    "attention_mode": 0,
    "sinks": None,
    "return_softmax_lse": False,
}

ATTENTION = Operator(
    "sparse_flash_attention",
    ("query", "key", "value", "sparse_indices", "scale_value"),
    {**_DEFAULTS, "query_rope": None, "key_rope": None},
    _check_16_bit,
    WINDOW_ARGUMENTS,
)
QUANT_ATTENTION = Operator(
    "kv_quant_sparse_flash_attention",
    (*ATTENTION.required, "key_quant_mode", "value_quant_mode"),
    {
        **_DEFAULTS,
        **dict.fromkeys(("key_dequant_scale", "value_dequant_scale", "key_dtype", "value_dtype")),
        **{name: QUANT_ATTRIBUTES[name] for name in ("quant_scale_repo_mode", "tile_size", "rope_head_dim")},
    },
    _check_quantised,
    WINDOW_ARGUMENTS,
)


def attention_of(arguments: Arguments) -> Operator:
    return QUANT_ATTENTION if "key_quant_mode" in arguments else ATTENTION
