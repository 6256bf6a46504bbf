"""What the cost models of the indexer and sparse attention share."""

from typing import Any

from perfkit.operators.batch.case import BatchCase


def query_sizes(case: BatchCase) -> dict[str, Any]:
    return {
        "q_len": max(q_len for q_len, _ in case.length_pairs),
        "query_tokens": case.query_tokens,
        "heads": case.heads,
        "heads × query_tokens": case.heads * case.query_tokens,
    }
