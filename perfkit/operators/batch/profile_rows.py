"""Reading a batch of requests from the shapes that a profile records for one launch."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from perfkit.errors import ContractError
from perfkit.operators.batch.case import BatchCase, Lengths
from perfkit.profiles.cases import OP, CapturedLaunch

QUANT_OF_DTYPE = {"int8": "int8", "float8_e4m3fn": "fp8", "hifloat8": "hifloat8"}
# A warning then names the line that called `Profile.cases`.
_USERS_FRAME = 6


def read_batch(
    case_type: type[BatchCase],
    launch: CapturedLaunch,
    indices: list[tuple[int, ...]],
    dtype_input: int,
    **more: Any,
) -> tuple[BatchCase, list[str]]:
    """Return a launch's case, and the names of the lengths that were assumed.

    Args:
        case_type: The class of the case.
        launch: Its first two inputs are the query and the key.
        indices: A list with the shape of the top-k indices, or an empty list if that was not recorded.
        dtype_input: The position of the input that has the case's `dtype`.
        more: Other fields of the case.
    """
    shapes, dtypes = launch.input_shapes, launch.input_dtypes
    # An absent optional input may have an empty slot or no slot, so these two are found by dtype and rank.
    integer_shapes = [shape for shape, dtype in zip(shapes, dtypes, strict=False) if dtype == "int32"]
    lengths = next((shape for shape in integer_shapes if len(shape) == 1), ())
    table = next((shape for shape in integer_shapes if len(shape) == 2), ())
    query = shapes[0]
    key = shapes[1] if len(shapes) > 1 else ()
    batch = query[0] if len(query) == 4 else next(iter(table or lengths), 0)
    if not (batch and any(indices) and len(query) in (3, 4) and len(key) in (3, 4)):
        raise launch.missing_shapes("query, key, lengths and indices")

    tokens = math.prod(query[:-2])
    max_kv_len = table[1] * key[1] if table else key[-3]
    layout = "TND" if len(query) == 3 else "BSND"
    fields: dict[str, Any] = {
        "batch": batch,
        # The assumption: requests share the query tensor and the cache evenly, up to a table row's length.
        "q_len": _even_split(tokens, batch),
        "kv_len": max(1, min(max_kv_len, math.prod(key[:-2]) // batch)) * more.get("ratio", 1),
        "heads": query[-2],
        "topk": indices[0][-1],
        "dtype": dtypes[dtype_input],
        "layout_query": layout,
    }
    if dtypes[1] in QUANT_OF_DTYPE:
        fields["quant"] = QUANT_OF_DTYPE[dtypes[1]]
    fields |= {"page_size": key[1]} if table else {"layout_kv": layout}
    given = _given_lengths(launch, batch, tokens)
    fields |= given | more
    case = case_type(**fields)

    most_keys = int(np.max(case.kv_len)) // more.get("ratio", 1)
    for name, size, limit, unit in (
        ("q_len", case.query_tokens, tokens, "tokens"),
        ("kv_len", most_keys, max_kv_len, "compressed keys" if "ratio" in more else "tokens"),
    ):
        if size > limit:
            reason = f"expected what fits the captured {launch.type}'s {limit} {unit}, got {size}"
            raise ContractError(OP, name, getattr(case, name), reason)
    if 2 * case.query_tokens < tokens:
        message = f"q_len fills {case.query_tokens} of a captured {launch.type}'s {tokens} tokens"
        warnings.warn(message, stacklevel=_USERS_FRAME)

    if not lengths:
        return case, []
    is_q_len_certain = layout == "TND" and batch in (1, tokens)
    uncertain = ["kv_len"] if is_q_len_certain else ["q_len", "kv_len"]
    return case, [name for name in uncertain if name not in given]


def _given_lengths(launch: CapturedLaunch, batch: int, tokens: int) -> dict[str, Lengths]:
    """Return the user's lengths for a launch of this many requests and query tokens."""
    given = {}
    for name, value in launch.given_lengths.items():
        lengths = value.get(tokens) if isinstance(value, Mapping) else value
        if isinstance(lengths, tuple | list) and len(lengths) != batch:
            reason = f"expected {batch} lengths for {tokens} tokens; pass a dict by tokens"
            raise ContractError(OP, name, lengths, reason)
        if lengths is not None:
            given[name] = lengths
    return given


def _even_split(total: int, parts: int) -> Lengths:
    size, remainder = divmod(total, parts)
    return (size + 1,) * remainder + (size,) * (parts - remainder) if remainder else size
