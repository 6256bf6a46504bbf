"""The layout, length and paging rules that the indexers and the attention operators share."""

import torch

from perfkit.chips import Family
from perfkit.core.rules import UNLIMITED, Rules
from perfkit.operators.batch.layout import (
    CAUSAL,
    KEY_LAYOUTS,
    QUERY_LAYOUTS,
    QUERY_LENGTHS,
    UNMASKED,
    KeyNames,
)

PAGE_SIZES = range(16, 1025, 16)


class LayoutRules:
    """Each method is one stage, because the operators run the stages in different orders."""

    def __init__(self, rules: Rules, names: KeyNames) -> None:
        self._rules, self._names, self._arguments = rules, names, rules.arguments
        rules.not_empty("query")
        rules.not_empty("key")
        rules.attribute("layout_query", QUERY_LAYOUTS)
        rules.attribute(names.layout, KEY_LAYOUTS)
        self._query_layout, self._key_layout = self._arguments["layout_query"], self._arguments[names.layout]
        self.paged = self._key_layout == "PA_BSND"
        if not self.paged and self._key_layout != self._query_layout:
            reason = (
                f"expected 'PA_BSND' or the query's layout {self._query_layout!r}, got {self._key_layout!r}"
            )
            rules.fail(names.layout, self._key_layout, reason)

    def mask(self) -> None:
        self._rules.attribute("sparse_mode", (UNMASKED, CAUSAL))
        self._rules.attribute("pre_tokens", (UNLIMITED,))
        self._rules.attribute("next_tokens", (UNLIMITED,))

    def optional_inputs(self) -> None:
        rules, why = self._rules, f"for the key layout {self._key_layout}"
        if self._query_layout == "TND":
            rules.present(QUERY_LENGTHS, "for the query layout TND")
        if self._key_layout != "BSND":
            rules.present(self._names.lengths, why)
        (rules.present if self.paged else rules.absent)("block_table", why)
        for name in self._per_request():
            rules.dtype(name, (torch.int32,))
            rules.rank(name, (2 if name == "block_table" else 1,))
            rules.not_empty(name)

    def ranks(self) -> None:
        self._rules.rank("query", (3 if self._query_layout == "TND" else 4,))
        self._rules.rank("key", (3 if self._key_layout == "TND" else 4,))

    def key_heads(self) -> None:
        self._rules.size("key", -2, "head count", (1,))

    def page_size(self) -> None:
        if self.paged:
            self._rules.size("key", 1, "page size", PAGE_SIZES)

    def request_counts(self) -> None:
        rules, counted = self._rules, self._per_request()
        if self._query_layout == "BSND":
            count, source = rules.shape_of("query")[0], "query"
        elif self._query_has_extra_zero():
            count, source = rules.shape_of(counted[-1])[0], counted[-1]
        else:
            count, source = rules.shape_of(QUERY_LENGTHS)[0], QUERY_LENGTHS
        for name in ["key", *counted] if self._key_layout == "BSND" else counted:
            shape = rules.shape_of(name)
            if shape[0] == count:
                continue
            reason = f"expected {count} on axis 0, one for each request in {source}, got {shape[0]}"
            if self._has_extra_zero(name, count):
                reason += (
                    "; drop the leading zero, since Ascend takes B entries and not GPU-style B+1 prefix sums"
                )
                rules.fail(name, rules.tensor(name).tolist(), reason)
            rules.fail(name, shape, reason)

    def strides(self, name: str) -> None:
        tensor = self._rules.tensor(name)
        if not (tensor[0] if self.paged else tensor).is_contiguous():
            what = "contiguous pages" if self.paged else "a contiguous tensor"
            reason = f"expected {what}, got strides {tensor.stride()}"
            self._rules.rule_out(name, tensor.stride(), {Family.ASCEND_950: reason})

    def contents(self) -> None:
        """What the vendor never looks at, and what then faults the device."""
        rules = self._rules
        query, key = rules.shape_of("query"), rules.shape_of("key")
        packed = self._query_layout == "TND"
        self._lengths(QUERY_LENGTHS, packed, query[0 if packed else 1], "query")
        if not self.paged:
            self._lengths(self._names.lengths, packed, key[0 if packed else 1], "key")
            return
        table, (pages, page_size) = rules.tensor("block_table").cpu(), key[:2]
        width = table.shape[1]
        holder = f"a block_table row of {width} pages of {page_size}"
        self._lengths(self._names.lengths, False, width * page_size, holder)
        used = torch.arange(width) * page_size < rules.tensor(self._names.lengths).cpu()[:, None]
        for request, column in (used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
            page = int(table[request, column])
            reason = (
                f"expected a page from 0 to {pages - 1} at [{request}, {column}], which is in use, got {page}"
            )
            rules.fail("block_table", page, reason)

    def _lengths(self, name: str, are_prefix_sums: bool, capacity: int, holder: str) -> None:
        if self._arguments[name] is None:
            return
        previous = 0
        for entry, length in enumerate(self._arguments[name].tolist()):
            if length < 0:
                expected = "a length that is not negative"
            elif length < previous:
                expected = f"prefix sums that never fall, so at least {previous}"
            elif length > capacity:
                expected = f"at most the {capacity} tokens that {holder} holds"
            else:
                previous = length if are_prefix_sums else 0
                continue
            self._rules.fail(name, length, f"expected {expected}, got {length} at entry {entry}")

    def _per_request(self) -> list[str]:
        names = QUERY_LENGTHS, self._names.lengths, "block_table"
        return [name for name in names if self._arguments[name] is not None]

    def _has_extra_zero(self, name: str, count: int) -> bool:
        tensor = self._rules.tensor(name)
        return tensor.shape == (count + 1,) and not tensor.is_meta and int(tensor[0]) == 0

    def _query_has_extra_zero(self) -> bool:
        """Whether the other arguments agree on one request fewer than the TND query lengths list."""
        count = self._rules.shape_of(self._per_request()[-1])[0]
        keys = self._names.lengths
        keys_agree = self._rules.shape_of(keys)[0] == count or self._has_extra_zero(keys, count)
        return keys_agree and self._has_extra_zero(QUERY_LENGTHS, count)
