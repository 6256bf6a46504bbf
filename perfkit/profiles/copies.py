"""The copies in an NPU's capture. They are no kernels, so only msprof's table of all tasks has them."""

from decimal import Decimal
from pathlib import Path

import pandas as pd

from perfkit.errors import CaptureError
from perfkit.profiles.columns import kernel_table

# Such as SDMA_SQE on the device, and PCIE_DMA_SQE to or from the host.
_COPY_TYPES = "DMA|MEMCO?PY|MEMSET"
_COLUMNS = ["kernel_type", "stream_id", "task_start(us)", "task_time(us)"]


def read_copies(path: Path) -> pd.DataFrame:
    """Return the copies in a `task_time` file, as a kernel table."""
    try:
        tasks = pd.read_csv(path, dtype=str, usecols=_COLUMNS)
    except ValueError as error:
        raise CaptureError(
            f"the profiler's {path.name} cannot be read, so copies would be missed: {error}"
        ) from error
    copies = tasks[tasks["kernel_type"].str.contains(_COPY_TYPES, case=False, na=False)]
    columns = dict.fromkeys(("name", "type", "core"), copies["kernel_type"]) | {
        "start_ns": copies["task_start(us)"].map(lambda start_us: int(Decimal(start_us) * 1000)),
        "duration_us": copies["task_time(us)"],
        "stream": pd.to_numeric(copies["stream_id"]),
        "origin": "profile",
    }
    return kernel_table(pd.DataFrame(columns))
