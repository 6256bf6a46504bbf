"""The dense attention case."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from perfkit.core.checker import Checker
from perfkit.core.rules import UNLIMITED, Arguments
from perfkit.operators.attention.case import FLOPS_PER_HEAD_AND_KEY, KEY_DIM, SCALE
from perfkit.operators.attention.checker import AttentionChecker
from perfkit.operators.attention.reference import NAMES
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.batch.layout import CAUSAL, UNMASKED
from perfkit.operators.batch.quant import LATENT_DIM, ROPE_DIM
from perfkit.operators.dense_attention.contract import (
    DENSE_ATTENTION,
    MASK_SHAPE,
    causal_mask,
    require_request_count,
)
from perfkit.operators.dense_attention.hard import hard_dense_values
from perfkit.operators.dense_attention.reference import DenseCall, as_sparse_arguments


@dataclass(frozen=True, kw_only=True, repr=False)
class DenseAttention(BatchCase):
    """A case of absorbed MLA over all visible keys, as a dense model decodes: FusedInferAttentionScore.

    Args:
        kv_len: The keys of each request, its queries included. A tuple gives one length for each request.
        q_len: The query tokens of each request, in the same way.
        batch: The number of requests. A tuple of lengths also sets it.
        heads: The number of query heads.
        dtype: `"bfloat16"` or `"float16"`.
        causal: Whether a query sees only the keys up to its own.
        page_size: The keys in one page.
        name: The case's name in tables.
        given: Your tensors. Only `Case.from_inputs` sets it.
    """

    operators = (DENSE_ATTENTION,)

    heads: int = 128
    # These are fields of the sparse cases. Here they have only one value.
    topk: ClassVar[int] = UNLIMITED  # type: ignore[misc]
    quant: ClassVar[None] = None  # type: ignore[misc]
    layout_query: ClassVar[str] = "TND"  # type: ignore[misc]
    layout_kv: ClassVar[str] = "PA_BSND"  # type: ignore[misc]

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        fields = cls._fields_of(as_sparse_arguments(arguments), NAMES)
        sizes = {name: fields[name] for name in ("batch", "q_len", "kv_len", "heads", "page_size")}
        causal = fields["causal"] or not cls(**sizes).needs_mask
        return cls(**sizes, dtype=arguments["query"].dtype, causal=causal)

    @property
    def needs_mask(self) -> bool:
        """A request's only query sees all keys, and the vendor's call then takes no mask."""
        return self.causal and any(q_len > 1 for q_len, _ in self.length_pairs)

    @property
    def cache_bytes_per_token(self) -> int:
        return 2 * KEY_DIM

    @property
    def flops(self) -> int:
        """The FLOPs of both matrix products, over the visible keys."""
        return self.heads * FLOPS_PER_HEAD_AND_KEY * self.visible_pairs

    @property
    def bytes(self) -> int:
        per_query = 2 * self.heads * (KEY_DIM + LATENT_DIM)
        return self.query_tokens * per_query + self.key_tokens * self.cache_bytes_per_token

    @property
    def memory_bytes(self) -> int:
        rows, row_bytes = self.query_dims[0], 2 * self.heads * KEY_DIM
        cache_bytes = math.prod(self.key_dims) * self.cache_bytes_per_token
        stored = self._stored_bytes(cache_bytes + rows * row_bytes + math.prod(MASK_SHAPE))
        reference = (
            16 * self.longest_kv_len * (KEY_DIM + 2 * self.heads) + 4 * self._checked_rows() * row_bytes
        )
        # The hard queries, a result, its copy on the host, and an earlier result for each set of inputs.
        return stored + reference + rows * (5 * row_bytes + 64 * KEY_DIM)

    def _outline(self) -> dict[str, Any]:
        # The lengths are lists, so even an outline of a huge batch would take much memory.
        require_request_count(self.batch)
        dtype = getattr(torch, self.dtype)
        pages, page_size = self.key_dims
        key = self._blank(dtype, pages, 1, page_size, LATENT_DIM)
        arguments = {
            "query": self._blank(dtype, *self.query_dims, self.heads, LATENT_DIM),
            "query_rope": self._blank(dtype, *self.query_dims, self.heads, ROPE_DIM),
            "key": key,
            "value": key,
            "key_rope": self._blank(dtype, pages, 1, page_size, ROPE_DIM),
            "block_table": self._layout_outline(NAMES)["block_table"],
            "actual_seq_qlen": list(accumulate(self._per_request(self.q_len))),
            "actual_seq_kvlen": list(self._per_request(self.kv_len)),
            "num_query_heads": self.heads,
            "num_key_value_heads": 1,
            "softmax_scale": SCALE,
            "input_layout": "TND",
            "sparse_mode": CAUSAL if self.needs_mask else UNMASKED,
            "block_size": page_size,
        }
        return arguments | ({"atten_mask": self._blank(torch.int8, *MASK_SHAPE)} if self.needs_mask else {})

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        arguments = self._outline()
        for name in ("query", "query_rope", "key", "key_rope"):
            arguments[name] = self._random(generator, *arguments[name].shape)
        arguments["value"] = arguments["key"]
        arguments["block_table"] = self._layout_arguments(NAMES, generator)["block_table"]
        return arguments | ({"atten_mask": causal_mask()} if self.needs_mask else {})

    def hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        pages = self._hard_pages(as_sparse_arguments(inputs), NAMES, generator)
        return pages | hard_dense_values({**inputs, **pages}, generator)

    def checker(self, inputs: Arguments) -> Checker:
        return AttentionChecker(DenseCall(inputs), self._sample_size())
