"""A small synthetic capture in msprof's layout, for trying the reader without a real capture."""

import csv
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perfkit.errors import ContractError, require_real
from perfkit.files import expanded

SYNTHETIC_MARK = "SYNTHETIC.txt"

_PIPES = ("aic_mac", "aic_mte2", "aic_fixpipe", "aic_scalar", "aiv_vec", "aiv_mte2", "aiv_mte3", "aiv_scalar")
_CACHE = "2048,128,1"


class _Kernel(NamedTuple):
    type: str
    core: str
    inputs: str
    dtypes: str
    output: str
    typical_us: float
    average_core_share: float = 0
    ratios: tuple[float, ...] | None = None


def _layer(indexer_us: float) -> list[_Kernel]:
    halves = "DT_BF16;DT_BF16"
    integers = "INT32;INT32;INT32"
    indexed = f"8,64,128;{_CACHE},128;8,64;8;8;8,256"
    attended = f"8,128,512;{_CACHE},512;{_CACHE},512;8,1,2048;8,256;8;8;8,128,64;{_CACHE},64"
    return [
        _Kernel("MatMulV2", "AI_CORE", "8,7168;7168,1536", halves, "8,1536",
                30, 0.9, (0.2, 0.9, 0.1, 0.3, 0, 0, 0, 0)),
        _Kernel("LightningIndexer", "MIX_AIC", indexed, f"{halves};DT_BF16;{integers}", "8,1,2048",
                indexer_us, 0.9, (0.3, 0.2, 0.5, 0.4, 0.8, 0.3, 0.1, 0.3)),
        _Kernel("Cast", "AI_CPU", "8,1,2048", "INT64", "8,1,2048", 25),
        _Kernel("Transpose", "AI_VECTOR_CORE", "128,8,512", "DT_BF16", "8,128,512",
                12, 0.8, (0, 0, 0, 0, 0.1, 0.5, 0.8, 0.2)),
        _Kernel("SparseFlashAttention", "MIX_AIC", attended, f"{halves};DT_BF16;INT32;{integers};{halves}",
                "8,128,512", 120, 0.35, (0.4, 0.7, 0.6, 0.4, 0.3, 0.6, 0.2, 0.8)),
    ]  # fmt: skip


def write_example(folder: str | os.PathLike[str], indexer_us: float = 250) -> Path:
    """Write three decode steps and one `msprof op` launch, all invented. They are read as `synthetic`.

    Args:
        folder: A new or empty folder. It is returned as a `Path`.
        indexer_us: The typical duration of the indexer's kernel. Change it to get two captures that differ.
    """
    folder = expanded(folder)
    layer = _layer(require_real("write_example", "indexer_us", indexer_us, 1))
    if folder.exists() and any(folder.iterdir()):
        raise ContractError("write_example", "folder", str(folder), "expected a new or empty folder")
    rng = np.random.default_rng(0)
    rows = []
    clock_us = 1_000_000.0
    for kind, core, shapes, dtypes, output, typical_us, core_share, ratios in layer * 3:
        duration_us = typical_us * rng.uniform(0.98, 1.02)
        clock_us += 200 if kind == "MatMulV2" else 2
        rows.append(
            {"Device_id": 0, "Stream ID": 2, "Op Name": kind, "OP Type": kind, "Task Type": core}
            | {
                "Task Start Time(us)": f"{clock_us:.3f}\t",
                "Task Duration(us)": f"{duration_us:.3f}",
                "Block Dim": 24,
            }
            | {"Input Shapes": f'"{shapes}"', "Input Data Types": dtypes, "Output Shapes": f'"{output}"'}
            | _counters("aicore_time(us)", duration_us * core_share, ratios)
        )
        clock_us += duration_us
    _write(folder / "PROF_000001_example/mindstudio_profiler_output/op_summary_20000101000000.csv", rows)

    launch = {
        "Op Name": "SparseFlashAttention_mix_aic",
        "Op Type": "mix",
        "Task Duration(us)": 120,
        "Block Dim": 24,
    }
    _write(folder / "OPPROF_example/OpBasicInfo.csv", [launch | {"Device Id": 0, "Rated Freq": 1800}])
    cores = []
    for block in range(24):
        # Eight decode tokens keep eight of the blocks busy.
        counters = _counters(
            "aic_time(us)", (115 if block < 8 else 4) * rng.uniform(0.96, 1), layer[-1].ratios
        )
        for core, side in (("cube0", "aic"), ("vector0", "aiv"), ("vector1", "aiv")):
            cells = {name: value if name.startswith(side) else "NA" for name, value in counters.items()}
            cores.append({"block_id": block, "sub_block_id": core} | cells)
    _write(folder / "OPPROF_example/PipeUtilization.csv", cores)
    (folder / SYNTHETIC_MARK).write_text(
        "perfkit made up every figure in this folder. No device was measured.\n"
    )
    return folder


def _counters(cube_time: str, core_us: float, ratios: tuple[float, ...] | None) -> dict[str, Any]:
    counters = {
        cube_time: core_us if ratios and any(ratios[:4]) else 0,
        "aiv_time(us)": core_us if ratios and any(ratios[4:]) else 0,
    }
    for pipe, ratio in zip(_PIPES, ratios or [0] * len(_PIPES), strict=True):
        counters |= {f"{pipe}_time(us)": core_us * ratio, f"{pipe}_ratio": ratio}
    return {name: f"{value:.3f}" if ratios else "N/A" for name, value in counters.items()}


def _write(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    rows = list(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
