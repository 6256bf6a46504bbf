"""Where each request's queries and its two caches lie, and which keys of each cache a query sees."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from perfkit.core.rules import UNLIMITED, Arguments
from perfkit.operators.attention.reference import NAMES
from perfkit.operators.batch.layout import CAUSAL, QUERY_LENGTHS, UNMASKED, Batch, Request

PAGED = "PA_BBND"
"""The memory layout that the other operators call PA_BSND."""
WINDOWED = 4
WINDOW_TOKENS = 128


class Side(NamedTuple):
    """The names of the arguments that describe the queries, or one cache."""

    tensor: str
    layout: str
    prefix_sums: str
    lengths: str
    table: str = ""


QUERIES = Side("q", "layout_q", "cu_seqlens_q", "seqused_q")
ORIGINAL = Side("ori_kv", "layout_kv", "cu_seqlens_ori_kv", "seqused_ori_kv", "ori_block_table")
COMPRESSED = Side("cmp_kv", "layout_kv", "cu_seqlens_cmp_kv", "seqused_cmp_kv", "cmp_block_table")


@dataclass(frozen=True, kw_only=True)
class WindowRequest(Request):
    """A request's original keys. A query sees `left` keys before its own, and `right` keys after it."""

    left: int
    right: int
    compressed: Request | None

    def window(self, row: int) -> range:
        """Return the positions in `ori_kv` that the query at `row` attends to."""
        position = self.kv_len - (self.rows.stop - row)
        return range(max(0, position - self.left), max(0, min(self.kv_len, position + self.right + 1)))

    def visible(self, row: int) -> int:
        return self.window(row).stop

    @property
    def all_windows(self) -> range:
        """The positions in `ori_kv` that any query attends to. No other position needs a page."""
        return range(self.window(self.rows[0]).start, self.kv_len) if self.rows else range(0)

    @property
    def seeing_rows(self) -> range:
        """The rows that see a key of either cache."""
        with_window = self.rows[-(self.kv_len + self.right) :] if self.kv_len else range(0)
        return max(with_window, self.compressed.seeing_rows if self.compressed else range(0), key=len)


def mode_of(arguments: Arguments) -> str:
    if arguments.get("cmp_kv") is None:
        return "swa"
    return "hca" if arguments.get("cmp_sparse_indices") is None else "csa"


def reach_of(arguments: Arguments) -> tuple[int, int]:
    """Return how many original keys a query sees before its own and after it. Either may be `UNLIMITED`."""
    if arguments["ori_mask_mode"] == WINDOWED:
        left, right = arguments["ori_win_left"], arguments["ori_win_right"]
        return UNLIMITED if left < 0 else int(left), UNLIMITED if right < 0 else int(right)
    return UNLIMITED, 0 if arguments["ori_mask_mode"] == CAUSAL else UNLIMITED


def caches_of(arguments: Arguments) -> list[Side]:
    return [cache for cache in (ORIGINAL, COMPRESSED) if cache.tensor in arguments]


def max_keys_from(arguments: Arguments, cache: Side) -> int:
    """Return the most keys that one query can take from a cache, without reading a tensor."""
    pages = arguments[cache.table].shape[1] if cache.table in arguments else 1
    held = arguments[cache.tensor].shape[-3] * pages
    if cache is ORIGINAL:
        return min(held, sum(reach_of(arguments)) + 1)
    return min(held, arguments["cmp_sparse_indices"].shape[-1]) if "cmp_sparse_indices" in arguments else held


def max_keys(arguments: Arguments) -> int:
    return sum(max_keys_from(arguments, cache) for cache in caches_of(arguments))


def batches_of(arguments: Arguments) -> tuple[Batch, Batch | None]:
    """Return a batch of `WindowRequest` for `ori_kv`, and a batch for any `cmp_kv`."""
    original = _batch_of(arguments, ORIGINAL)
    compressed = None if arguments.get("cmp_kv") is None else _batch_of(arguments, COMPRESSED)
    if compressed and arguments["cmp_mask_mode"] == CAUSAL:
        ratio = int(arguments["cmp_ratio"])
        compressed.requests = [
            replace(part, causal=True, ratio=ratio).with_tokens(whole.kv_len)
            for whole, part in zip(original.requests, compressed.requests, strict=True)
        ]
    left, right = reach_of(arguments)
    original.requests = [
        WindowRequest(
            **vars(replace(whole, causal=right == 0)),
            left=left,
            right=right,
            compressed=compressed.requests[whole.number] if compressed else None,
        )
        for whole in original.requests
    ]
    return original, compressed


def lengths_of(arguments: Arguments, side: Side) -> list[int] | None:
    """Return each request's length as the arguments state it. A paged cache may have none."""
    if (lengths := arguments.get(side.lengths)) is not None:
        return lengths.tolist()
    if arguments[side.layout] == "TND":
        return arguments[side.prefix_sums].cpu().diff().tolist()
    count, padded = arguments[side.tensor].shape[:2]
    return None if arguments[side.layout] == PAGED else [padded] * count


def as_sparse_arguments(arguments: Arguments, cache: Side) -> dict[str, Any]:
    """Return the queries and one cache under sparse attention's names, with no mask and no used lengths."""

    def without_zero(side: Side) -> object:
        return arguments[side.prefix_sums][1:] if arguments[side.layout] == "TND" else None

    return {
        "query": arguments["q"],
        "key": arguments[cache.tensor],
        "block_table": arguments.get(cache.table),
        "layout_query": arguments["layout_q"],
        NAMES.layout: "PA_BSND" if arguments["layout_kv"] == PAGED else arguments["layout_kv"],
        QUERY_LENGTHS: without_zero(QUERIES),
        NAMES.lengths: without_zero(cache),
        "sparse_mode": UNMASKED,
    }


def _batch_of(arguments: Arguments, cache: Side) -> Batch:
    batch = Batch(as_sparse_arguments(arguments, cache), NAMES)
    # A request may use only the start of its padded or packed part.
    q_lens, kv_lens = lengths_of(arguments, QUERIES), lengths_of(arguments, cache)
    batch.requests = [
        replace(
            request,
            rows=request.rows[: q_lens[request.number]] if q_lens else request.rows,
            kv_len=kv_lens[request.number] if kv_lens else 0,
        )
        for request in batch.requests
    ]
    return batch
