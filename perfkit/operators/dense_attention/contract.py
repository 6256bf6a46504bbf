"""The arguments and rules of the vendor's fused attention, for absorbed MLA on a paged cache."""

import torch
from torch import Tensor

from perfkit.core.rules import Operator, Rules
from perfkit.errors import ContractError, is_integer
from perfkit.operators.attention.contract import POWERS_OF_TWO, check_scale, check_value_is_key
from perfkit.operators.batch.contract import PAGE_SIZES, check_lengths, check_pages
from perfkit.operators.batch.layout import CAUSAL, UNMASKED
from perfkit.operators.batch.quant import HALF_DTYPES, LATENT_DIM, ROPE_DIM
from perfkit.operators.dense_attention.reference import LENGTH_NAMES, DenseCall

MAX_REQUESTS = 4096
MASK_SHAPE = (2048, 2048)


def causal_mask() -> Tensor:
    """Return the mask that `sparse_mode=3` needs, whatever the lengths are. A 1 hides a key."""
    return torch.ones(MASK_SHAPE, dtype=torch.int8, device="cpu").triu_(1)


def require_request_count(count: int) -> None:
    if count > MAX_REQUESTS:
        reason = f"expected at most {MAX_REQUESTS} requests, got {count}"
        raise ContractError(DENSE_ATTENTION.name, "actual_seq_qlen", count, reason)


def _check(rules: Rules) -> None:
    rules.attribute("input_layout", ("TND",))
    _check_tensors(rules)
    tokens, heads, _ = rules.shape_of("query")
    pages, _, page_size, _ = rules.shape_of("key")
    rules.attribute("num_query_heads", (heads,))
    # The default of 0 means as many as the query has.
    rules.attribute("num_key_value_heads", (1, 0) if heads == 1 else (1,))
    rules.attribute("block_size", (page_size,))
    rules.attribute("return_softmax_lse", (False,))
    check_scale(rules, "softmax_scale")
    _check_mask(rules)
    _check_request_counts(rules)
    check_lengths(rules, "actual_seq_qlen", rules.arguments["actual_seq_qlen"], True, tokens, "query")
    check_pages(rules, "actual_seq_kvlen", rules.arguments["actual_seq_kvlen"], pages, page_size)
    if rules.check_contents:
        check_value_is_key(rules, DenseCall)


def _check_tensors(rules: Rules) -> None:
    rules.rank("query", (3,))
    rules.not_empty("query")
    rules.dtype("query", HALF_DTYPES)
    rules.size("query", 1, "head count", POWERS_OF_TWO)
    rules.size("query", 2, "head size", (LATENT_DIM,))
    rules.rank("key", (4,))
    rules.not_empty("key")
    query, key = rules.shape_of("query"), rules.shape_of("key")
    if key[1] != 1:
        reason = (
            f"expected [pages, 1, page size, {LATENT_DIM}], with the one head before the slots, got {key}"
        )
        rules.fail("key", key, reason)
    rules.size("key", 2, "page size", PAGE_SIZES)
    rules.size("key", 3, "head size", (LATENT_DIM,))
    shapes = {
        "key": key,
        "value": key,
        "query_rope": (*query[:2], ROPE_DIM),
        "key_rope": (*key[:3], ROPE_DIM),
    }
    for name, shape in shapes.items():
        rules.present(name, "in MLA mode")
        rules.dtype(name, (rules.tensor("query").dtype,))
        rules.shape(name, shape)
    rules.present("block_table", "since MLA needs a paged cache")
    rules.dtype("block_table", (torch.int32,))
    rules.rank("block_table", (2,))
    rules.not_empty("block_table")


def _check_mask(rules: Rules) -> None:
    """Allow only the masks that `sparse_mode` describes, since perfkit's kernels do not read `atten_mask`."""
    rules.attribute("sparse_mode", (UNMASKED, CAUSAL))
    if rules.arguments["sparse_mode"] == UNMASKED:
        rules.absent("atten_mask", f"with sparse_mode={UNMASKED}")
        return
    rules.present("atten_mask", f"with sparse_mode={CAUSAL}")
    rules.dtype("atten_mask", (torch.int8, torch.uint8, torch.bool))
    rules.shape("atten_mask", MASK_SHAPE)
    if not rules.check_contents:
        return
    mask, expected = rules.tensor("atten_mask").cpu().view(torch.int8), causal_mask()
    if not torch.equal(mask, expected):
        row, column = (mask != expected).nonzero()[0].tolist()
        entry = int(mask[row, column])
        reason = f"expected 1 above the diagonal and 0 elsewhere, got {entry} at [{row}, {column}]"
        rules.fail("atten_mask", entry, reason)


def _check_request_counts(rules: Rules) -> None:
    count = rules.shape_of("block_table")[0]
    require_request_count(count)
    for name in LENGTH_NAMES:
        lengths = rules.arguments[name]
        if not (isinstance(lengths, list | tuple) and all(map(is_integer, lengths))):
            hint = "; call its .tolist()" if isinstance(lengths, Tensor) else ""
            reason = f"expected a Python list of integers, got {type(lengths).__name__}{hint}"
            rules.fail(name, getattr(lengths, "shape", lengths), reason)
        if len(lengths) != count:
            reason = f"expected {count} entries, one for each row of block_table, got {len(lengths)}"
            if len(lengths) == count + 1 and lengths[0] == 0:
                reason += "; drop the leading zero, since Ascend takes B entries and not B+1 prefix sums"
            rules.fail(name, lengths, reason)


class _SecondSpelling(Operator):
    @property
    def kernel_type(self) -> str:
        """torch_npu's functions with and without `_v2` launch the same kernel."""
        return super().kernel_type.removesuffix("V2")


DENSE_ATTENTION = _SecondSpelling(
    "fused_infer_attention_score_v2",
    ("query", "key", "value"),
    {
        **dict.fromkeys(("query_rope", "key_rope", "atten_mask", *LENGTH_NAMES, "block_table")),
        "num_query_heads": 1,
        "num_key_value_heads": 0,
        "softmax_scale": 1.0,
        "input_layout": "BSH",
        "sparse_mode": UNMASKED,
        "block_size": 0,
        "return_softmax_lse": False,
    },
    _check,
)
