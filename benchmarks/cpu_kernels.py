"""Compares the CPU kernels with their baselines. Every ratio is from paired samples of one run."""

import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numba
import psutil
import torch

import perfkit as pk
from benchmarks.ratios import checked_call, paired_us, report
from perfkit.devices import find_device
from perfkit.kernels.products import dot_rows

CPU = find_device("cpu")
SIDE = 2048
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


def eager_indexer(inputs: dict[str, Any], dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The indexer for one query a request, in plain PyTorch. The requests must fill their pages."""
    table = inputs["block_table"]
    keys = inputs["key"].index_select(0, table.flatten()).view(len(table), -1, 128).to(dtype)
    dots = (inputs["query"].to(dtype) @ keys.mT).relu_()
    scores = inputs["weights"].to(dtype)[:, None] @ dots
    return scores.topk(inputs["sparse_count"]).indices.int(), torch.empty(0, dtype=inputs["query"].dtype)


def eager_attention(inputs: dict[str, Any], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Sparse attention for one query a request, in plain PyTorch. Every index must be a key."""
    positions, page_size = inputs["sparse_indices"][:, 0].long(), inputs["key"].shape[1]
    slots = inputs["block_table"].gather(1, positions // page_size) * page_size + positions % page_size
    latent, rope = (
        inputs[name].flatten(0, 2).index_select(0, slots.flatten()).unflatten(0, slots.shape).to(dtype)
        for name in ("key", "key_rope")
    )
    logits = inputs["query"].to(dtype) @ latent.mT + inputs["query_rope"].to(dtype) @ rope.mT
    out = (inputs["scale_value"] * logits).softmax(-1) @ latent
    return out.to(inputs["query"].dtype), torch.empty(0), torch.empty(0)


def decode(case: pk.Case, eager: Callable[..., Any]) -> None:
    print(f"tiled, decode: {case}")
    inputs = case.inputs()
    case.check(inputs, eager(inputs, torch.float32))
    # Without bfloat16 units, the float32 peer is the faster one.
    peers = {f"eager {name}": partial(eager, inputs, dtype) for name, dtype in DTYPES.items()}
    us = paired_us({"tiled": checked_call(case, "tiled")} | peers)
    for name in peers:
        report(f"time / {name}'s", us["tiled"] / us[name], at_most=0.7)


def against_products(title: str, cases: list[Any], rate_at_least: float, quantised_at_most: float) -> None:
    print(title)
    plain, *quantised = cases
    left, right = torch.randn(2, SIDE, SIDE)
    # With its second operand transposed, bfloat16 is eight times as fast on a processor without the units.
    products = {
        f"{name} torch.mm": partial(torch.mm, left.to(dtype), right.to(dtype).T)
        for name, dtype in DTYPES.items()
    }
    products["float32 oneDNN"] = partial(dot_rows, left, right)
    us = paired_us({case.quant or case.dtype: checked_call(case, "tiled") for case in cases} | products)
    flop_ratio = plain.flops / (2 * SIDE**3)
    for name in products:
        report(f"FLOP rate / {name}'s", flop_ratio * us[name] / us[plain.dtype], at_least=rate_at_least)
    for case in quantised:
        has_target = case.quant == "int8" or isinstance(case, pk.SparseAttention)
        report(
            f"{case.quant} time / {plain.dtype} time",
            us[case.quant] / us[plain.dtype],
            quantised_at_most if has_target else None,
        )


def eager_dense(inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense MLA for one query, in plain PyTorch. The request must fill its pages."""
    pages = inputs["block_table"][0]
    latent, rope = (inputs[name].index_select(0, pages).flatten(0, 2).float() for name in ("key", "key_rope"))
    logits = inputs["query"][0].float() @ latent.T + inputs["query_rope"][0].float() @ rope.T
    out = (inputs["softmax_scale"] * logits).softmax(-1) @ latent
    return out[None].to(inputs["query"].dtype), torch.empty(0)


def dense_attention() -> None:
    for heads in (128, 16):
        print(f"tiled dense attention, 1 query, 32768 keys, {heads} heads")
        dense = pk.DenseAttention(kv_len=32768, heads=heads)
        # 16 queries that each select 2048 keys do the same work.
        sparse = pk.SparseAttention(q_len=16, kv_len=32768, heads=heads)
        inputs = dense.inputs()
        dense.check(inputs, eager_dense(inputs))
        calls = {"dense": checked_call(dense, "tiled"), "sparse": checked_call(sparse, "tiled")}
        us = paired_us(calls | {"eager torch": partial(eager_dense, inputs)})
        report("time for a key / tiled sparse attention's", us["dense"] / us["sparse"], at_most=1.1)
        report("speed-up over eager torch", us["eager torch"] / us["dense"])


def compressed_attention() -> None:
    print("tiled compressed attention, 16 queries, 640 keys each, 64 heads")
    cases = {
        "csa": pk.CompressedAttention(batch=16, kv_len=65536),
        "hca": pk.CompressedAttention(batch=16, kv_len=65536, mode="hca"),
        "sparse": pk.SparseAttention(batch=16, kv_len=16384, topk=640, heads=64),
    }
    us = paired_us({name: checked_call(case, "tiled") for name, case in cases.items()})
    for mode in ("csa", "hca"):
        report(f"{mode} time for a key / sparse attention's", us[mode] / us["sparse"], at_most=1.1)


def extra_bytes(case: pk.Case) -> int:
    """Return the largest rise in resident memory during one call, minus the size of its outputs."""
    checked_call(type(case)(kv_len=4096), "tiled")  # type: ignore[call-arg]
    inputs = case.inputs()
    process = psutil.Process()
    done = threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            resident.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    result = getattr(pk.ops, case.op)(**inputs, variant="tiled")
    done.set()
    watcher.join()
    case.check(inputs, result)
    return max(resident) - resident[0] - sum(tensor.nbytes for tensor in result)


def memory() -> None:
    print("memory beyond inputs and outputs, 1024 queries on 131072 keys")
    for case in (pk.Indexer(q_len=1024, kv_len=131072), pk.SparseAttention(q_len=1024, kv_len=131072)):
        # A new process, so that memory freed by earlier work cannot hide the rise.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            extra = pool.submit(extra_bytes, case).result()
        print(
            f"  {case.op:<44}{extra / 1e6:6.0f} MB  target under 1000: {'met' if extra < 1e9 else 'MISSED'}"
        )


def main() -> None:
    versions = f"torch {torch.__version__}, numba {numba.__version__}"
    print(f"Measured on cpu ({CPU.chip}, {torch.get_num_threads()} threads), {versions}")
    decode(pk.Indexer(batch=8, kv_len=8192), eager_indexer)
    decode(pk.SparseAttention(batch=8, kv_len=8192), eager_attention)
    quants = [None, "int8", "fp8"]
    indexers = pk.grid(pk.Indexer, q_len=64, kv_len=32768, quant=quants)
    against_products("tiled indexer, 64 queries, 32768 keys, 64 heads", indexers, 0.85, 1.0)
    attentions = pk.grid(pk.SparseAttention, q_len=32, kv_len=32768, quant=quants)
    against_products("tiled attention, 32 queries, 32768 keys, top-k 2048, 128 heads", attentions, 0.70, 1.3)
    dense_attention()
    compressed_attention()
    memory()


if __name__ == "__main__":
    main()
