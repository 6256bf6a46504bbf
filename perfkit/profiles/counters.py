"""Which counters can be believed, and the bandwidth that a kernel reached."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from perfkit.profiles.balance import CUBE_CORE_COUNTS
from perfkit.profiles.columns import PIPE_RATIOS, PIPES
from perfkit.profiles.work import recorded_bytes

# Counters and durations come from different clocks, so a counter may be this much too large.
TOLERANCE = 1.25
# No chip is known to exceed this, even from its L2 cache. More means that the tensors were only partly used.
MOST_GB_PER_S = 6000

_READS_ITS_OUTPUT = r"slice|gather|embedding"
_MATRIX_PRODUCTS = r"(weight)?(quant)?(batch)?matmul(v\d)?$"
_FILLS = r"zeroslike|oneslike|fill"
_USES_PART = r"scatter|index|cache|update|put|attention|attn|moe|rope|rotary|strided|copy|memset|superkernel"


def impossible_counters(kernels: pd.DataFrame) -> np.ndarray:
    """Return whether each launch has a counter that cannot be true, such as one that was never reset."""
    # The profiler counts a partly filled last wave as full, and msprof op mixes the counters of replays.
    is_rough = (kernels["block_dim"] > CUBE_CORE_COUNTS[0]).to_numpy(bool, na_value=False)
    is_replayed = kernels["launch"].notna().to_numpy() if "launch" in kernels else False
    most_us = (kernels["duration_us"].to_numpy() + 1) * np.where(is_rough | is_replayed, 2, TOLERANCE)
    most = dict.fromkeys(PIPE_RATIOS, np.where(is_replayed, 2, TOLERANCE))
    most |= {name.replace("ratio", "time_us"): most_us for name in PIPE_RATIOS}
    most |= {f"{side}_time_us": most_us for side in PIPES}
    is_impossible = np.zeros(len(kernels), bool)
    for name in most.keys() & set(kernels.columns):
        values = kernels[name].to_numpy(float)
        is_impossible |= (values < 0) | (values > most[name])
    return is_impossible


def bandwidth_gb_per_s(known: Mapping[str, Any]) -> tuple[float, float] | None:
    """Return a kernel's rates of reading and writing, if its shapes show how many bytes it moves."""
    op = known.get("op", "")
    is_vector = known.get("core") in ("AI_VECTOR_CORE", "MIX_AIV")
    if not (is_vector or re.match(_MATRIX_PRODUCTS, op, re.IGNORECASE)) or not known.get("median_us"):
        return None
    read, written = recorded_bytes(known, "input"), recorded_bytes(known, "output")
    if re.search(_USES_PART, op, re.IGNORECASE) or "input_shapes" not in known:
        return None
    if re.search(_READS_ITS_OUTPUT, op, re.IGNORECASE):
        # A gather may take a row many times. A gradient instead reads the table that it adds to.
        read = written if "grad" in op.lower() else min(written, read)
    elif re.match(_FILLS, op, re.IGNORECASE):
        read = 0
    elif op == "TensorMove":
        written = read
    read_rate, write_rate = (size / known["median_us"] / 1e3 for size in (read, written))
    return (read_rate, write_rate) if 0 < read_rate + write_rate < MOST_GB_PER_S else None
