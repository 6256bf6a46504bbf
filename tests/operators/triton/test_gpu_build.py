"""Every kernel builds for sm_90 as it would be launched, and its default tiling suits the GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import perfkit as pk
from perfkit import Variant
from tests.doubles.interpreter import tl  # noqa: F401  Skips this file where stock Triton is missing.

TILED = Variant("tiled")
UNPAGED = {
    "q_len": (3, 1),
    "kv_len": 300,
    "heads": 8,
    "dtype": "float16",
    "layout_query": "BSND",
    "layout_kv": "BSND",
}
JOBS = [
    (pk.Polar(2**31 + 5, 2**31 + 5), Variant("simd"), "H100"),
    (pk.Polar((8, 1, 8, 1, 8, 1, 8, 1), (8, 8, 1, 8, 1, 8, 1, 7)), Variant("simd", reuse_trig=True), "H100"),
    (pk.Polar((2**16, 1), (2**16,)), Variant("simt"), "H100"),
    *(
        (kind(**fields), TILED, "H100")
        for kind in (pk.Indexer, pk.SparseAttention)
        for fields in [
            {"kv_len": 8192},
            *({"q_len": 4096, "kv_len": 8192, "quant": quant} for quant in (None, "int8", "fp8")),
            UNPAGED,
        ]
    ),
    (pk.Polar((), ()), Variant("simd", reuse_trig=True), "H100"),
    (pk.Pipeline(**UNPAGED | {"kv_len": 2**22, "topk": 1}), TILED, "H100"),
    (pk.Indexer(kv_len=300, page_size=48), Variant("tiled", key_tile=64), "H100"),
    (pk.SparseAttention(kv_len=300, block_size=4, layout_kv="TND"), TILED, "H100"),
    (pk.DenseAttention(q_len=4, kv_len=8192, heads=16), TILED, "H100"),
    (pk.CompressedAttention(kv_len=8192, return_lse=True), TILED, "H100"),
    (pk.Pipeline(q_len=64, kv_len=8192, quant="fp8"), TILED, "A10"),
]


def test_kernels_build_and_fit(tmp_path):
    script = Path(__file__).parents[2] / "doubles/build_for_gpu.py"
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = json.loads(subprocess.check_output([sys.executable, script, *map(repr, JOBS)], env=env))
    for (case, _, gpu), kernels in zip(JOBS, built, strict=True):
        for kernel in kernels:
            assert kernel["target"] == {"H100": "sm_90", "A10": "sm_86"}[gpu]
            assert kernel["spare_shared_bytes"] >= 0, (case, kernel)
            assert kernel["wrapped"] == [], case
            # Accurate sine takes 32 bytes of stack. Much more would be registers that spill.
            assert kernel["stack_bytes"] <= 64, (case, kernel)
            assert "sin.approx" not in kernel["instructions"]
        if getattr(case, "q_len", 0) == 4096:
            products = next(kernel for kernel in kernels if kernel["kernel"] != "attention_pack")
            assert "wgmma" in products["instructions"]

    sources = "".join(
        path.read_text() for path in Path(pk.__file__).parent.glob("operators/*/triton_kernel.py")
    )
    names = {kernel["kernel"] for kernels in built for kernel in kernels}
    assert len(names) == sum(sources.count(f"def {op}_") for op in ("polar", "indexer", "attention"))
