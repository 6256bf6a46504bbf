"""Where a request's queries and keys lie. Lengths are read on the device, so the host never waits."""

import triton
import triton.language as tl


@triton.jit
def query_rows(
    request: tl.tensor, q_lengths: tl.tensor, padded_q_len: tl.tensor, TND: tl.constexpr
) -> "tuple":
    """Return a request's first query row, and the row after its last."""
    if TND:
        first, stop = _sum_before(q_lengths, request), tl.load(q_lengths + request)
    else:
        first = request * padded_q_len
        stop = first + padded_q_len if q_lengths is None else first + tl.load(q_lengths + request)
    return first, stop


@triton.jit
def key_span(request: tl.tensor, kv_lengths: tl.tensor, page_size: tl.tensor, TND: tl.constexpr) -> "tuple":
    """Return a request's first slot and its key count. BSND has a page for each request, and TND one page."""
    if TND:
        first = _sum_before(kv_lengths, request)
        count = tl.load(kv_lengths + request) - first
    else:
        first = request * 0
        count = first + page_size if kv_lengths is None else tl.load(kv_lengths + request)
    return first, count


@triton.jit
def visible_keys(
    row: tl.tensor,
    request: tl.tensor,
    stop_row: tl.tensor,
    kv_len: tl.tensor,
    residuals: tl.tensor,
    RATIO: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """Return how many keys a row sees. The last query sees all keys, and a padding row sees none.

    A key stands for `RATIO` tokens, and the last `residuals` tokens of a request have no key yet.
    """
    if CAUSAL:
        hidden_tokens = stop_row - 1 - row
        if residuals is not None:
            hidden_tokens -= tl.load(residuals + request)
        kv_len = tl.maximum(kv_len - tl.cdiv(tl.maximum(hidden_tokens, 0), RATIO), 0)
    return tl.where(row < stop_row, kv_len, 0)


@triton.jit
def request_of(
    row: tl.tensor, q_lengths: tl.tensor, padded_q_len: tl.tensor, requests: tl.tensor, TND: tl.constexpr
) -> tl.tensor:
    """Return the request of a row. TND rows after the last prefix sum are the last request's padding."""
    if TND:
        low = row * 0
        high = low + requests - 1
        while low < high:
            middle = (low + high) // 2
            is_later = tl.load(q_lengths + middle) <= row
            low, high = tl.where(is_later, middle + 1, low), tl.where(is_later, high, middle)
    else:
        low = row // padded_q_len
    return low


@triton.jit
def locate(
    request: tl.tensor,
    slots: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    TND: tl.constexpr,
) -> "tuple":
    """Return the page and the slot of one key or a vector of keys, as int64: a cache can exceed 2^31."""
    if block_table is None:
        page = request * 0 if TND else request
    else:
        column = slots // PAGE_SIZE
        page = tl.load(block_table + request * table_width + column)
        slots -= column * PAGE_SIZE
    return page.to(tl.int64), slots.to(tl.int64)


@triton.jit
def fp8_values(codes: tl.tensor) -> tl.tensor:
    """Decode float8_e4m3fn bytes to float16, for a toolchain without fp8. Both formats have subnormals."""
    magnitude = codes.to(tl.int16) & 0x7F
    value = (magnitude * 128).to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    value = tl.where(value > 448.0, float("nan"), value)
    return tl.where(codes.to(tl.float16) < 0, -value, value).to(tl.float16)


@triton.jit
def _sum_before(prefix_sums: tl.tensor, request: tl.tensor) -> tl.tensor:
    return tl.where(request > 0, tl.load(prefix_sums + tl.maximum(request - 1, 0)), 0)
