"""Turns a call's layout into the arguments of the Triton kernels. It also works on meta tensors."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.errors import Unavailable
from perfkit.kernels.triton.target import target_of
from perfkit.operators.batch.layout import CAUSAL, QUERY_LENGTHS, KeyNames

# Positions and counts are compared as float32, which is exact up to here.
MAX_KEYS = 2**24


class Layout:
    def __init__(self, op: str, arguments: Arguments, names: KeyNames) -> None:
        query, key, table = arguments["query"], arguments["key"], arguments.get("block_table")
        if key.dtype == torch.uint8:
            raise Unavailable(op, "key_dtype", "hifloat8", "Triton has no hifloat8 dtype; use int8 or fp8")
        self.target = target_of(query)
        self.fp8_as_bytes = key.dtype == torch.float8_e4m3fn and not self.target.has_fp8
        self.query_dims, self.heads = tuple(query.shape[:-2]), query.shape[-2]
        self.rows = math.prod(self.query_dims)
        self._arguments, self._names = arguments, names
        self._query_is_packed = arguments["layout_query"] == "TND"
        self._key_is_packed = arguments[names.layout] == "TND"
        self.requests = len(arguments[QUERY_LENGTHS] if self._query_is_packed else query)
        self.page_size = 0 if table is None else key.shape[1]
        self.padded_keys = key.shape[-3] * (1 if table is None else table.shape[1])
        if (longest := self.longest(enough=MAX_KEYS)) > MAX_KEYS:
            reason = f"the Triton kernels take up to {MAX_KEYS:,} keys a request, and this holds {longest:,}"
            raise Unavailable(op, "key", tuple(key.shape), reason)

    def longest(self, enough: int) -> int:
        """Return an upper bound on the keys of one request.

        A TND tensor holds the keys of the whole batch, so its size is a loose bound. Reading the lengths
        synchronises the device, so they are read only if that size is more than `enough`.
        """
        if not self._key_is_packed or self.padded_keys <= enough:
            return self.padded_keys
        prefix_sums = self._arguments[self._names.lengths]
        if prefix_sums.is_meta:
            return ceil_div(self.padded_keys, self.requests)
        return max(1, *(stop - start for start, stop in pairwise([0, *prefix_sums.tolist()])))

    def length_arguments(self) -> dict[str, Any]:
        return {
            "q_lengths": self.dense(QUERY_LENGTHS),
            "kv_lengths": self.dense(self._names.lengths),
            "requests": self.requests,
            "padded_q_len": 0 if self._query_is_packed else self.query_dims[-1],
            "padded_kv_len": self.padded_keys,
            "QUERY_TND": self._query_is_packed,
            "KEY_TND": self._key_is_packed,
            "CAUSAL": bool(self._arguments["sparse_mode"] == CAUSAL),
        }

    def key_arguments(self) -> dict[str, Any]:
        table = self.dense("block_table")
        return self.length_arguments() | {
            "block_table": table,
            "table_width": 0 if table is None else table.shape[1],
            "PAGE_SIZE": self.page_size,
            "FP8_AS_BYTES": self.fp8_as_bytes,
        }

    def dense(self, name: str) -> Any:
        """Return an argument as a contiguous tensor, or None if it was not given."""
        tensor = self._arguments.get(name)
        return None if tensor is None else self._as_stored(tensor, tensor.is_contiguous())

    def pages(self, name: str) -> tuple[Any, int]:
        """Return a key-side tensor and its stride from page to page. Gaps between pages need no copy."""
        if (tensor := self._arguments.get(name)) is None:
            return None, 0
        # The packed rows of a quantised cache are also read as float32.
        is_aligned = tensor.element_size() > 1 or not (tensor.stride(0) % 4 or tensor.storage_offset() % 4)
        is_dense = (tensor[0] if self.page_size else tensor).is_contiguous()
        stored = self._as_stored(tensor, is_dense and is_aligned)
        return stored, stored.stride(0)

    def _as_stored(self, tensor: Tensor, in_place: bool) -> Tensor:
        # fp8 is copied as bytes, because the rope and scale bytes in a packed row can look like NaNs.
        raw = tensor.view(torch.int8) if tensor.dtype == torch.float8_e4m3fn else tensor
        raw = raw if in_place else raw.clone(memory_format=torch.contiguous_format)
        return raw if self.fp8_as_bytes else raw.view(tensor.dtype)
