"""The layout, length, paging and dtype rules that the indexers and the attention operators share."""

from collections.abc import Sequence

import torch

from perfkit.chips import Family
from perfkit.core.rules import UNLIMITED, Rules
from perfkit.errors import is_among
from perfkit.operators.batch.layout import (
    CAUSAL,
    KEY_LAYOUTS,
    QUERY_LAYOUTS,
    QUERY_LENGTHS,
    UNMASKED,
    KeyNames,
)
from perfkit.operators.batch.quant import HIFLOAT8_NAMES

PAGE_SIZES = range(16, 1025, 16)


def check_declared_dtype(rules: Rules, name: str) -> None:
    """Require the argument `<name>_dtype` to be hifloat8 for a uint8 tensor, and None for any other."""
    argument = f"{name}_dtype"
    declared = rules.arguments[argument]
    dtype = rules.tensor(name).dtype
    if declared is None and dtype == torch.uint8:
        rules.fail(argument, None, f"expected 'hifloat8' or torch_npu.hifloat8 for a uint8 {name}, got None")
    if declared is not None and not (dtype == torch.uint8 and is_among(declared, HIFLOAT8_NAMES)):
        reason = f"expected None, or hifloat8 with a uint8 {name}, got {declared!r} with {dtype}"
        rules.fail(argument, declared, reason)


def check_lengths(
    rules: Rules, name: str, lengths: Sequence[int], are_prefix_sums: bool, capacity: int, container: str
) -> None:
    previous = 0
    for entry, length in enumerate(lengths):
        if length < 0:
            expected = "a length that is not negative"
        elif length < previous:
            expected = f"prefix sums that never fall, so at least {previous}"
        elif length > capacity:
            expected = f"at most the {capacity} tokens that {container} holds"
        else:
            previous = length if are_prefix_sums else 0
            continue
        rules.fail(name, length, f"expected {expected}, got {length} at entry {entry}")


def check_pages(rules: Rules, name: str, lengths: Sequence[int], pages: int, page_size: int) -> None:
    """Check that the key lengths fit the block table. With `check_contents`, also check its used entries."""
    width = rules.shape_of("block_table")[1]
    container = f"a block_table row of {width} pages of {page_size}"
    check_lengths(rules, name, lengths, False, width * page_size, container)
    if rules.check_contents:
        check_used_pages(rules, "block_table", [range(length) for length in lengths], pages, page_size)


def check_used_pages(rules: Rules, name: str, positions: Sequence[range], pages: int, page_size: int) -> None:
    """Check the entries of a block table that hold these positions of each request."""
    table = rules.tensor(name).cpu()
    starts, stops = torch.tensor([(span.start, span.stop) for span in positions], device="cpu").T[:, :, None]
    page_starts = torch.arange(table.shape[1], device="cpu") * page_size
    is_used = (page_starts + page_size > starts) & (page_starts < stops)
    bad_entries = (is_used & ((table < 0) | (table >= pages))).nonzero()
    if len(bad_entries):
        request, column = bad_entries[0].tolist()
        page = int(table[request, column])
        reason = (
            f"expected a page from 0 to {pages - 1} at [{request}, {column}], which is in use, got {page}"
        )
        rules.fail(name, page, reason)


class LayoutRules:
    """Each method checks one group of rules, because the operators check the groups in different orders."""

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
        rules = self._rules
        why = f"for the key layout {self._key_layout}"
        if self._query_layout == "TND":
            rules.present(QUERY_LENGTHS, "for the query layout TND")
        if self._key_layout != "BSND":
            rules.present(self._names.lengths, why)
        if self.paged:
            rules.present("block_table", why)
        else:
            rules.absent("block_table", why)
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
        rules = self._rules
        names = self._per_request()
        if self._query_layout == "BSND":
            source = "query"
        elif self._query_has_extra_zero():
            source = names[-1]
        else:
            source = QUERY_LENGTHS
        count = rules.shape_of(source)[0]
        if self._key_layout == "BSND":
            names = ["key", *names]
        for name in names:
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
            expected = "contiguous pages" if self.paged else "a contiguous tensor"
            reason = f"expected {expected}, got strides {tensor.stride()}"
            self._rules.rule_out(name, tensor.stride(), {Family.ASCEND_950: reason})

    def contents(self) -> None:
        """Check the lengths and the block table. The vendor does not, and bad values fault the device."""
        rules = self._rules
        query, key = rules.shape_of("query"), rules.shape_of("key")
        packed = self._query_layout == "TND"
        self._lengths(QUERY_LENGTHS, packed, query[0 if packed else 1], "query")
        if not self.paged:
            self._lengths(self._names.lengths, packed, key[0 if packed else 1], "key")
            return
        name = self._names.lengths
        check_pages(rules, name, rules.tensor(name).tolist(), *key[:2])

    def _lengths(self, name: str, are_prefix_sums: bool, capacity: int, container: str) -> None:
        if (lengths := self._arguments[name]) is not None:
            check_lengths(self._rules, name, lengths.tolist(), are_prefix_sums, capacity, container)

    def _per_request(self) -> list[str]:
        """Return the names of the given arguments that have one entry for each request."""
        names = QUERY_LENGTHS, self._names.lengths, "block_table"
        return [name for name in names if self._arguments[name] is not None]

    def _has_extra_zero(self, name: str, count: int) -> bool:
        tensor = self._rules.tensor(name)
        return tensor.shape == (count + 1,) and not tensor.is_meta and int(tensor[0]) == 0

    def _query_has_extra_zero(self) -> bool:
        """Return whether the TND query lengths have a leading zero, judging by the other arguments."""
        count = self._rules.shape_of(self._per_request()[-1])[0]
        keys = self._names.lengths
        keys_agree = self._rules.shape_of(keys)[0] == count or self._has_extra_zero(keys, count)
        return keys_agree and self._has_extra_zero(QUERY_LENGTHS, count)
