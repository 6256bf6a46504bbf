"""A model's attention time and cache in one decode step."""

from typing import Any

import pandas as pd

from perfkit.core.results import require_columns
from perfkit.display import text
from perfkit.show.findings.prose import NOTHING, WORDING, Finding, together, two_digits
from perfkit.show.series import (
    mention,
    origin_of,
)

_STEP_COLUMNS = ["name", "tensor_parallel", "batch", "kv_len", "q_len", "chip"]


def decode_step(decode: pd.DataFrame) -> Finding:
    """Say each variant's attention time over all layers, and what it saves in time and cache.

    Args:
        decode: The table of `pk.decode_attention`. Each model, batch and context gives two paragraphs.
    """
    require_columns("findings.decode_step", decode, ("layers", "step_us", "cache_bytes", "memory_share"))
    lines = []
    for (name, ranks, batch, kv_len, *_), table in decode.groupby(_STEP_COLUMNS, sort=False):
        rows = table.to_dict("records")
        step = f"{name} at TP{ranks}, {mention('batch', batch)} and {mention('kv_len', kv_len)}"
        times = ", ".join(map(_step_time, rows))
        speedups = (
            f"Against {row['baseline']}, {row['variant']} has a speed-up of {row['speedup']:.2f}× "
            f"({row['speedup_lo']:.2f} to {row['speedup_hi']:.2f}; {WORDING[row['verdict']]})."
            for row in rows
            if row["variant"] != row["baseline"]
        )
        lines.append(
            " ".join([f"For {step}, attention over all {rows[0]['layers']} layers takes {times}.", *speedups])
        )
        lines.append(_caches(rows))
    return together(*lines, f"This is {origin_of(decode)}.") if lines else Finding(NOTHING)


def _step_time(row: dict[Any, Any]) -> str:
    step_ms, lo_ms, hi_ms = (text(row[f"time_{end}us"] * row["layers"] / 1e3) for end in ("", "lo_", "hi_"))
    return f"{step_ms} ms ({lo_ms} to {hi_ms}) for {row['variant']}"


def _caches(rows: list[dict[Any, Any]]) -> str:
    sizes = ", ".join(f"{text(row['cache_bytes'] / 1e9)} GB for {row['variant']}" for row in rows)
    if pd.isna(rows[0]["memory_share"]):
        return f"A rank's cache takes {sizes}."
    limits = ", ".join(
        f"{text(two_digits(row['kv_len'] / row['memory_share']))} for {row['variant']}" for row in rows
    )
    return f"A rank's cache takes {sizes}. With no weights, it fills the chip's memory at context {limits}."
