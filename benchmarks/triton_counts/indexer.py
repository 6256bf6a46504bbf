"""Counts of the Triton indexer, from Huawei's compiler and Triton's interpreter. They are not times."""

import importlib
import multiprocessing
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import perfkit as pk
from benchmarks.triton_counts import Count
from perfkit.chips import Family
from perfkit.core.registry import find_kernel
from perfkit.kernels.triton.target import Step, Target, aiming_at
from perfkit.workers.interpreter import launch_step

LONG_ROW = 131072
# The interpreter's methods that compute a block. Splats, reshapes and address sums are left out.
COMPUTING = ("binary_op", "unary_op", "ternary_op", "cast_impl", "create_gather", "create_trans")


@dataclass
class Work:
    """What the top-k of one row did. Loads and operations are counted in elements."""

    score_loads: int = 0
    position_loads: int = 0
    operations: int = 0
    loads_by_program: Counter[int] = field(default_factory=Counter)


def hard_rows(keys: int) -> dict[str, Tensor]:
    normal = torch.randn(keys, generator=torch.Generator().manual_seed(0))
    return {
        "normal": normal,
        "equal": torch.ones(keys),
        "ties": normal.round(),
        "clustered": 1 + (4 * normal).round() * 2**-23,
        "rising": normal.sort().values,
        "NaN": normal.where(normal > 2.5, torch.nan),
        "infinite": normal.sign() * torch.inf,
    }


def counted_top_k(scores: Tensor, topk: int, chip: pk.Chip, **tiling: Any) -> Work:
    """Interpret the top-k of one row with these scores, check its result, and return what it did."""
    interpreter = importlib.import_module("triton.runtime.interpreter")
    launches = importlib.import_module("perfkit.kernels.interpreter.launching").Launches()
    work = Work()

    def count_load(builder: Any, loaded: Any, pointers: Any, mask: Any, *_: Any) -> None:
        if loaded.data.size > 1 and (elements := int(mask.data.sum())):
            work.loads_by_program[builder.grid_idx[0]] += elements
            if loaded.data.dtype.kind == "f":
                work.score_loads += elements
            else:
                work.position_loads += elements

    def count_result(_: Any, result: Any, *__: Any) -> None:
        work.operations += result.data.size if result.data.size > 1 else 0

    def count_input(_: Any, __: Any, inputs: Any) -> None:
        work.operations += inputs[0].handle.data.size

    def run(step: Step) -> None:
        if step.kernel.endswith("indexer_scores"):
            step.arguments["scores"][0, : len(scores)] = scores
        else:
            launch_step(step)

    watched: list[tuple[type, str, Callable[..., None]]] = [
        (interpreter.InterpreterBuilder, "create_masked_load", count_load),
        *((interpreter.InterpreterBuilder, name, count_result) for name in COMPUTING),
        *((owner, "apply_impl", count_input) for owner in (interpreter.ReduceOps, interpreter.ScanOps)),
    ]
    case = pk.Indexer(kv_len=len(scores), topk=topk, heads=16, layout_query="BSND", layout_kv="BSND")
    arguments = case.check_inputs(case.inputs())
    with ExitStack() as stack:
        for owner, name, count in watched:
            stack.enter_context(mock.patch.object(owner, name, _watching(getattr(owner, name), count)))
        stack.enter_context(
            aiming_at(Target(chip.name, chip.family, chip.cube_cores, chip.vector_cores, run))
        )
        stack.enter_context(launches.interpreted())
        kernel = find_kernel(pk.Indexer, "tiled", "npu", case.op)
        indices, _ = kernel.launch(pk.Variant("tiled", **tiling), case.op, arguments).function(**arguments)
    best = scores.where(~scores.isnan(), -torch.inf).argsort(descending=True, stable=True)[:topk]
    if indices.flatten().tolist() != sorted(best.tolist()) + [-1] * (topk - len(best)):
        raise AssertionError(f"the top {topk} of {len(scores)} scores are wrong")
    return work


def _watching(method: Callable[..., Any], count: Callable[..., None]) -> Callable[..., Any]:
    def watched(owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(owner, *args, **kwargs)
        count(owner, result, *args)
        return result

    return watched


def _top_k_counts(soc: str) -> list[Count]:
    chip = pk.chip(soc)
    rows: list[Count] = []
    # The largest top-k drops the least at each level, and has the fewest parts.
    for keys, topk in ((8192, 2048), (LONG_ROW, 2048), (LONG_ROW, 8192)):
        scores = hard_rows(keys)
        # A long row is slow to interpret. Equal scores take every step of a bisection.
        names = list(scores) if keys == 8192 else ["normal", "equal"]
        works = {name: counted_top_k(scores[name], topk, chip) for name in names}
        passes = max(work.score_loads for work in works.values()) / keys
        positions = max(work.position_loads for work in works.values()) / keys
        operations = {name: round(work.operations / keys) for name, work in works.items()}
        what = f"Top {topk} of {keys:,}"
        rows += [
            (f"{what}: loads of each score, worst row", round(passes, 2), "at most 5", passes <= 5),
            (f"{what}: positions loaded for each key, worst row", round(positions, 2), "", True),
            (f"{what}: vector operations for each key, normal row", operations["normal"], "", True),
            (f"{what}: vector operations for each key, worst row", max(operations.values()), "", True),
        ]
        if keys == LONG_ROW:
            cores, half = len(works["normal"].loads_by_program), chip.vector_cores // 2
            rows.append((f"{what}: vector cores that load scores", cores, f"at least {half}", cores >= half))
    passes = counted_top_k(torch.randn(2048), 2048, chip).score_loads / 2048
    return [*rows, ("Top 2048 of 2,048: loads of each score", passes, "0", passes == 0)]


def counts(soc: str) -> list[Count]:
    rows: list[Count] = []
    for quant in (None, "int8", "fp8") if pk.chip(soc).family == Family.ASCEND_950 else (None, "int8"):
        check = pk.compile_check(pk.Indexer(q_len=64, kv_len=8192, quant=quant), "tiled", soc)
        keys = check.tiling["key_tile"] if check.ok else 0
        rows.append(
            (f"Indexer scores, {quant or 'bfloat16'}: keys in a tile that fits", keys, "128", keys >= 128)
        )
    # Triton reads this variable as it is imported, so the interpreter needs a new process.
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return rows + pool.submit(_top_k_counts, soc).result()
