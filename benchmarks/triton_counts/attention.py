"""What the compiler's IR shows of sparse attention at its default tiling. These are counts, not times."""

from typing import Any

import perfkit as pk
from benchmarks.triton_counts import Count

CASE: dict[str, Any] = {"q_len": 64, "kv_len": 8192, "heads": 128, "topk": 2048}
LATENT_DIM = 512


def counts(soc: str) -> list[Count]:
    rows: list[Count] = []
    plain_loop = None
    for quant in (None, "int8", "fp8") if "950" in soc else (None, "int8"):
        check = pk.compile_check(pk.SparseAttention(**CASE, quant=quant), "tiled", soc)
        if not check.ok:
            raise RuntimeError(check.reason)
        (attention,) = (kernel for kernel in check.kernels if kernel.kernel == "attention_tiles")
        loop = [step for step in attention.loops if "KEY_TILE" in step.loop]
        if not loop:
            raise RuntimeError("the IR of attention_tiles shows no loop over keys")
        plain_loop = plain_loop or loop
        scalars = sum(map(_scalar_accesses, loop))
        keys, both_work = check.tiling["key_tile"], bool(attention.both_vector_cores)
        gathers, gather_scalars = _gathers_of_a_row(check, LATENT_DIM * (1 if quant else 2))
        name = f"attention, {quant or 'bfloat16'}"
        rows += [
            (f"{name}: gathers of each row, for 128 heads", gathers, "1", gathers == 1),
            (f"{name}: scalar accesses to gather a row, for 128 heads", gather_scalars, "", True),
            (f"{name}: scalar accesses in a step", scalars, "0", scalars == 0),
            (f"{name}: keys in a step", keys, "at least 128", keys >= 128),
            (f"{name}: both vector cores work", both_work, "True", both_work),
        ]
        if quant:
            rows.append(
                (f"{name}: the same loop as bfloat16", loop == plain_loop, "True", loop == plain_loop)
            )
    return rows


def _scalar_accesses(step: Any) -> int:
    return int(step.scalar_loads + step.scalar_stores + step.scalar_ub_accesses)


def _gathers_of_a_row(check: Any, latent_bytes: int) -> tuple[int, float]:
    """Return how often a row is gathered, and its share of the scalar accesses in the loops that do that.

    A gather shows as repeated copies of one row. In the attention loop, each tile of heads repeats it.
    """
    head_tiles = -(-CASE["heads"] // check.tiling["head_tile"])
    gathers, scalars = 0, 0.0
    for kernel in check.kernels:
        times = head_tiles if kernel.kernel == "attention_tiles" else 1
        for step in kernel.loops:
            for copy in step.transfers:
                if (copy.source, copy.bytes) == ("GM", latent_bytes) and copy.repeats > 1:
                    gathers += times
                    scalars += times * _scalar_accesses(step) / copy.repeats
    return gathers, scalars
