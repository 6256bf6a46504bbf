"""SparseFlashMla's arguments and rules. Where upstream's documents and code disagree, both are accepted."""

from itertools import pairwise

import torch

from perfkit.chips import Family
from perfkit.core.rules import Operator, Rules
from perfkit.errors import is_integer, require_integer
from perfkit.operators.attention.contract import check_scale
from perfkit.operators.batch.contract import PAGE_SIZES, check_lengths, check_used_pages
from perfkit.operators.batch.layout import CAUSAL, QUERY_LAYOUTS, UNMASKED
from perfkit.operators.batch.quant import HALF_DTYPES, LATENT_DIM
from perfkit.operators.compressed_attention.kernel_types import KERNEL_TYPES
from perfkit.operators.compressed_attention.layout import (
    COMPRESSED,
    ORIGINAL,
    PAGED,
    QUERIES,
    WINDOW_TOKENS,
    WINDOWED,
    Side,
    lengths_of,
    mode_of,
)
from perfkit.operators.compressed_attention.reference import CompressedCall

METADATA_SHAPE = (1024,)
_UP_TO_128 = range(1, 129)
_MOST_ENTRIES_ON_A2 = 8192
_UNSUPPORTED = ("ori_sparse_indices", "ori_topk_length", "cmp_topk_length")
_LAYOUT_TENSORS = (
    *(QUERIES.prefix_sums, ORIGINAL.prefix_sums, COMPRESSED.prefix_sums),
    *(ORIGINAL.table, COMPRESSED.table),
    *(QUERIES.lengths, ORIGINAL.lengths, COMPRESSED.lengths, "cmp_residual_kv"),
)


def _check(rules: Rules) -> None:
    arguments = rules.arguments
    _check_layouts(rules)
    _check_query(rules)
    for name in _UNSUPPORTED:
        rules.absent(name, "since perfkit supports no list of original keys, and no length for a list")
    rules.present("ori_kv", "with the window's keys")
    mode = mode_of(arguments)
    caches = [ORIGINAL] if mode == "swa" else [ORIGINAL, COMPRESSED]
    if mode == "swa":
        for name in ("cmp_sparse_indices", *COMPRESSED[2:], "cmp_residual_kv"):
            rules.absent(name, "without cmp_kv")
    for cache in caches:
        _check_cache(rules, cache)
    if mode == "csa":
        _check_indices(rules)
    _check_window(rules)
    _check_compression(rules, mode)
    for side in (QUERIES, *caches):
        _check_side_arguments(rules, side)
    _check_request_counts(rules, caches)
    _check_other_arguments(rules)
    if rules.check_contents:
        _check_contents(rules, caches)


def _check_layouts(rules: Rules) -> None:
    rules.attribute("layout_q", QUERY_LAYOUTS)
    rules.attribute("layout_kv", (*QUERY_LAYOUTS, PAGED))
    layout_q, layout_kv = rules.arguments["layout_q"], rules.arguments["layout_kv"]
    if layout_kv not in (PAGED, layout_q):
        reason = f"expected {PAGED!r} or the query's layout {layout_q!r}, got {layout_kv!r}"
        rules.fail("layout_kv", layout_kv, reason)


def _check_query(rules: Rules) -> None:
    rules.rank("q", (3 if rules.arguments["layout_q"] == "TND" else 4,))
    rules.not_empty("q")
    rules.dtype("q", HALF_DTYPES)
    rules.size("q", -2, "head count", _UP_TO_128)
    rules.size("q", -1, "head size", (LATENT_DIM,))


def _check_cache(rules: Rules, cache: Side) -> None:
    name, layout = cache.tensor, rules.arguments["layout_kv"]
    tensor, dtype = rules.tensor(name), rules.tensor("q").dtype
    if tensor.itemsize == 1:
        reason = (
            f"expected dtype {dtype}; perfkit does not support mixed_quant_sparse_flash_mla's 8-bit cache"
        )
        rules.fail(name, tensor.dtype, reason)
    rules.dtype(name, (dtype,))
    rules.rank(name, (3 if layout == "TND" else 4,))
    rules.not_empty(name)
    rules.size(name, -2, "head count", (1,))
    rules.size(name, -1, "head size", (LATENT_DIM,))
    if layout == PAGED:
        rules.size(name, 1, "page size", PAGE_SIZES, on_950=range(1, PAGE_SIZES.stop))
    if not (tensor[0] if layout == PAGED else tensor).is_contiguous():
        expected = "contiguous pages" if layout == PAGED else "a contiguous tensor"
        rules.fail(name, tensor.stride(), f"expected {expected}, got strides {tensor.stride()}")


def _check_indices(rules: Rules) -> None:
    name = "cmp_sparse_indices"
    rules.dtype(name, (torch.int32,))
    rules.rank(name, (rules.tensor("q").ndim,))
    rules.not_empty(name)
    shape = rules.shape_of(name)
    rules.shape(name, (*rules.shape_of("q")[:-2], 1, shape[-1]))
    if shape[-1] > _MOST_ENTRIES_ON_A2:
        reason = f"expected a top-k of 1 to {_MOST_ENTRIES_ON_A2}, got {shape[-1]}"
        rules.rule_out(name, shape, {Family.A2_A3: reason})


def _check_window(rules: Rules) -> None:
    rules.attribute("ori_mask_mode", (WINDOWED,), on_950=(UNMASKED, CAUSAL, WINDOWED))
    for name, on_a2 in (("ori_win_left", WINDOW_TOKENS - 1), ("ori_win_right", 0)):
        value = rules.arguments[name]
        if not (is_integer(value) and value >= -1):
            rules.fail(name, value, f"expected a number of keys, or -1 for no limit, got {value!r}")
        if value != on_a2:
            rules.rule_out(name, value, {Family.A2_A3: f"expected {on_a2}, got {value}"})


def _check_compression(rules: Rules, mode: str) -> None:
    ratio = rules.arguments["cmp_ratio"]
    if mode == "swa":
        rules.attribute("cmp_mask_mode", (UNMASKED, CAUSAL))
        if require_integer(rules.op, "cmp_ratio", ratio, 0) != 1:
            rules.rule_out("cmp_ratio", ratio, {Family.ASCEND_950: f"expected 1 without cmp_kv, got {ratio}"})
        return
    rules.attribute("cmp_mask_mode", (CAUSAL,), on_950=(UNMASKED, CAUSAL))
    rules.attribute("cmp_ratio", (1, 2, 4) if mode == "csa" else (128,), on_950=_UP_TO_128)
    mask = rules.arguments["cmp_mask_mode"]
    why = f"with cmp_mask_mode={mask} and cmp_ratio={ratio}"
    (rules.present if mask == CAUSAL and ratio > 1 else rules.absent)("cmp_residual_kv", why)


def _check_side_arguments(rules: Rules, side: Side) -> None:
    layout = rules.arguments[side.layout]
    why = f"for {side.layout}={layout!r}"
    (rules.present if layout == "TND" else rules.absent)(side.prefix_sums, why)
    if side.table:
        (rules.present if layout == PAGED else rules.absent)(side.table, why)
    # Upstream also calls the compressed lengths optional. With a mask, they follow from the original ones.
    if layout == PAGED and (side is ORIGINAL or rules.arguments["cmp_mask_mode"] != CAUSAL):
        rules.present(side.lengths, why)


def _check_request_counts(rules: Rules, caches: list[Side]) -> None:
    counts = {}
    if rules.arguments["layout_q"] == "BSND":
        counts["q"] = rules.shape_of("q")[0]
    if rules.arguments["layout_kv"] == "BSND":
        counts |= {cache.tensor: rules.shape_of(cache.tensor)[0] for cache in caches}
    given = [name for name in _LAYOUT_TENSORS if rules.arguments[name] is not None]
    for name in given:
        rules.dtype(name, (torch.int32,))
        rules.rank(name, (2 if name.endswith("table") else 1,))
        rules.not_empty(name)
    sums = [name for name in given if name.startswith("cu_")]
    counts |= {name: rules.shape_of(name)[0] for name in given if name not in sums}
    # Prefix sums often lack their zero, so they give the count only if no other argument does.
    by_sums = {name: max(1, rules.shape_of(name)[0] - 1) for name in sums}
    source = next(iter(counts)) if counts else max(sums, key=by_sums.__getitem__)
    count = (counts | by_sums)[source]
    for name, size in counts.items():
        if size != count:
            reason = f"expected {count} on axis 0, one for each request in {source}, got {size}"
            rules.fail(name, rules.shape_of(name), reason)
    for name in sums:
        if (size := rules.shape_of(name)[0]) != count + 1:
            reason = f"expected {count + 1} entries, a 0 and a sum for each request in {source}, got {size}"
            if size == count:
                reason += "; add the leading zero, since this operator takes B+1 prefix sums"
            rules.fail(name, rules.shape_of(name), reason)


def _check_other_arguments(rules: Rules) -> None:
    rules.present("sinks", "with one logit for each head")
    rules.dtype("sinks", (torch.float32,))
    rules.shape("sinks", rules.shape_of("q")[-2:-1])
    if rules.arguments["metadata"] is not None:
        rules.dtype("metadata", (torch.int32,))
        rules.shape("metadata", METADATA_SHAPE)
    check_scale(rules, "softmax_scale")
    rules.attribute("topk_value_mode", (1,))
    rules.attribute("return_softmax_lse", (False, True))


def _check_contents(rules: Rules, caches: list[Side]) -> None:
    """The vendor checks no contents, and bad values fault the device."""
    for side in (QUERIES, *caches):
        _check_lengths(rules, side)
    if COMPRESSED in caches and rules.arguments["cmp_mask_mode"] == CAUSAL:
        _check_compressed_lengths(rules)
    call = CompressedCall(rules.arguments)
    if rules.arguments["layout_kv"] == PAGED:
        _check_pages(rules, ORIGINAL, [request.all_windows for request in call.requests])
        if call.compressed:
            _check_pages(rules, COMPRESSED, [range(part.kv_len) for part in call.compressed.batch.requests])
    if call.compressed and call.mode == "csa" and call.indices.min() < -1:
        # Padding may hold any value, so only the entries that would be read are checked.
        for request, row in call.compressed.batch.seeing_rows():
            entries = call.entries(request, row)
            negative = entries[entries < 0]
            if len(negative) and (entry := int(negative[0])) != -1:
                reason = f"expected a position, or -1 to end the row, got {entry} in query row {row}"
                rules.fail("cmp_sparse_indices", entry, reason)


def _check_lengths(rules: Rules, side: Side) -> None:
    shape, layout = rules.shape_of(side.tensor), rules.arguments[side.layout]
    lengths = [] if rules.arguments[side.lengths] is None else rules.tensor(side.lengths).tolist()
    if layout == "BSND":
        check_lengths(rules, side.lengths, lengths, False, shape[1], side.tensor)
    elif layout == PAGED:
        width = rules.shape_of(side.table)[1]
        container = f"a row of {side.table}, with {width} pages of {shape[1]},"
        check_lengths(rules, side.lengths, lengths, False, width * shape[1], container)
    else:
        sums = rules.tensor(side.prefix_sums).tolist()
        if sums[0] != 0:
            reason = f"expected prefix sums that start with a leading zero, got {sums[0]} at entry 0"
            rules.fail(side.prefix_sums, sums[0], reason)
        check_lengths(rules, side.prefix_sums, sums, True, shape[0], side.tensor)
        for entry, (length, (start, stop)) in enumerate(zip(lengths, pairwise(sums), strict=False)):
            if not 0 <= length <= stop - start:
                reason = f"expected 0 to the {stop - start} tokens that {side.prefix_sums} gives the request"
                rules.fail(side.lengths, length, f"{reason}, got {length} at entry {entry}")


def _check_compressed_lengths(rules: Rules) -> None:
    """Versions of upstream's reference disagree, unless the compressed lengths match the original ones."""
    arguments, ratio = rules.arguments, rules.arguments["cmp_ratio"]
    sources = (COMPRESSED.lengths, COMPRESSED.prefix_sums, COMPRESSED.tensor)
    source = next(name for name in sources if arguments[name] is not None)
    lengths = lengths_of(arguments, COMPRESSED)
    residuals = rules.tensor("cmp_residual_kv").tolist() if ratio > 1 else None
    for number, tokens in enumerate(lengths_of(arguments, ORIGINAL) or []):
        for name, values, sign, expected in (
            (source, lengths, "//", tokens // ratio),
            ("cmp_residual_kv", residuals, "%", tokens % ratio),
        ):
            if values and values[number] != expected:
                reason = (
                    f"expected {tokens} {sign} {ratio} = {expected} for request {number}, from its original "
                    f"length and cmp_ratio, got {values[number]}"
                )
                rules.fail(name, values[number], reason)


def _check_pages(rules: Rules, cache: Side, used_positions: list[range]) -> None:
    shape, (pages, page_size) = rules.shape_of(cache.table), rules.shape_of(cache.tensor)[:2]
    if (longest := max(span.stop for span in used_positions)) > shape[1] * page_size:
        reason = f"expected rows with room for {longest} keys, got {shape[1]} pages of {page_size}"
        rules.fail(cache.table, shape, reason)
    check_used_pages(rules, cache.table, used_positions, pages, page_size)


COMPRESSED_ATTENTION = Operator(
    "sparse_flash_mla",
    ("q",),
    {
        **dict.fromkeys(("ori_kv", "cmp_kv", "cmp_sparse_indices", *_LAYOUT_TENSORS, *_UNSUPPORTED)),
        "sinks": None,
        "metadata": None,
        "softmax_scale": 1.0,
        "cmp_ratio": 1,
        "ori_mask_mode": WINDOWED,
        "cmp_mask_mode": CAUSAL,
        "ori_win_left": -1,
        "ori_win_right": -1,
        "layout_q": "BSND",
        "layout_kv": "BSND",
        "topk_value_mode": 1,
        "return_softmax_lse": False,
    },
    _check,
    ignored=("topk_value_mode",),
    other_kernel_types=KERNEL_TYPES,
)
