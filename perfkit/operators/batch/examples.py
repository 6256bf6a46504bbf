"""The cases that the doctor and the self-test run for the indexer and for sparse attention."""

from collections.abc import Callable

from perfkit.operators.batch.case import BatchCase


def smallest_cases(case_type: Callable[..., BatchCase]) -> list[BatchCase]:
    """Return a case of the plain operator and one of the quantised operator."""
    return [case_type(kv_len=128, quant=quant) for quant in (None, "int8")]


def checked_cases(case_type: Callable[..., BatchCase]) -> list[BatchCase]:
    """Return cases with production heads and top-k in each format, and a case for each other layout."""
    formats = [case_type(q_len=(2, 1), kv_len=(4100, 300), quant=quant) for quant in (None, "int8", "fp8")]
    layouts = [
        case_type(
            q_len=(9, 0, 5), kv_len=(2500, 7, 3), heads=32, dtype=dtype, layout_query=layout, layout_kv=layout
        )
        for layout, dtype in (("BSND", "float16"), ("TND", "bfloat16"))
    ]
    return formats + layouts
