"""The notebooks with `device="npu"`, on the stand-in board and through the real sweep.

The host must compute and check every result, so the tests put in smaller sizes and fewer cases. All other
code is the notebook's. `python -m benchmarks.exports notebook` runs notebook 01 at its own sizes.
"""

import re
from itertools import product

import matplotlib.pyplot as plt
import pytest

import perfkit as pk
from perfkit.core.registry import find_kernel
from perfkit.core.results import results_table
from perfkit.core.variant import as_variant
from perfkit.errors import as_list
from perfkit.kernels.triton.target import Target, aiming_at
from tests.doubles.board.notebooks import NOTEBOOKS, code_cells, run_notebook

POLAR, ATTENTION = "01_polar_simd_vs_simt", "02_sparse_attention"
LONG_CONTEXT = "07_long_context"
SMALL_POLAR = {"22 - 2 * rank": "16 - 2 * rank", "max_rounds=15": "max_rounds=10"}
SMALL_ATTENTION = {
    "[2048, 4096, 8192, 16384, 32768], [1, 4]": "[512, 4096], [1]",
    "[256, 1024, 2048]": "[256]",
    "[8, 32, 128]": "[8]",
    "kv_len=4096": "kv_len=512",
    "sorted({1, 8, requests})": "requests, kv_len=[2048, 65536]",
    "q_len=4, kv_len=8192": "heads=8, kv_len=4096",
}


@pytest.fixture
def run(board, tmp_path):
    """Runs a notebook beside workload files that have only their smallest cases."""
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "data/workloads").mkdir(parents=True)
    for path in (NOTEBOOKS.parent / "data/workloads").glob("*.csv"):
        header, *lines = path.read_text().splitlines()
        kept = [line for line, case in zip(lines, pk.read_cases(path), strict=True) if is_small(case, line)]
        text = "\n".join([header, *kept]).replace(",8,1,8192,", ",1,1,2048,")
        (tmp_path / "data/workloads" / path.name).write_text(text)

    def run(name, edits=None, **parameters):
        tables, shown = board.run(
            run_notebook, name, parameters | {"device": "npu"}, edits, tmp_path / "notebooks"
        )
        assert "profiler.py" not in board.printed
        return tables, shown

    return run


def is_small(case, line):
    return case.elements <= 65 * 65 if case.op == "polar" else " decode 8x8K," in line


def assert_timed_on_the_board(rows):
    assert set(rows["status"]) == {"ok"}, set(rows["reason"])
    assert set(rows["device"] + " " + rows["timer"]) == {"npu:0 kernel"}
    assert (rows["time_us"] > 0).all()


def test_start_here(board, run):
    board.set(kernel_us={"polar": 40, "polar_simd": 10, "polar_simt": 80})
    tables, shown = run("00_start_here", {"(1, 16, 256, 1024)": "(1, 16, 64)"})
    assert_timed_on_the_board(tables["results"])
    assert tables["comparison"]["verdict"].tolist() == ["same", "faster", "slower"] * 3
    assert tables["results"]["time_us"][0] == pytest.approx(40, rel=0.05)
    assert "vendor wins against simt from 1K to 64K elements" in shown
    assert "simd wins against vendor from 1K to 64K elements" in shown
    assert "Profile(captures=1" in shown


def test_polar_on_a_950_with_both_builds(board, run):
    packages = {"simd_package": board.package("simd", 0.5), "simt_package": board.package("simt")}
    tables, shown = run(POLAR, SMALL_POLAR, **packages)
    for name in ("everything", "measured", "floor"):
        assert_timed_on_the_board(tables[name])
    simd = tables["measured"].query("variant == 'upstream simd'")
    assert set(simd["custom_op_path"]) == {packages["simd_package"]}
    assert simd["verdict"].tolist() == ["faster"] * 18
    assert simd["speedup"].median() == pytest.approx(2, rel=0.05)
    assert "(Ascend950PR_9589): upstream simd wins against upstream simt from 256 to 4K elements" in shown
    # On the stand-in, a kernel that moves this little takes 2 µs. Events would add the launch.
    assert tables["floor"]["floor_us"].tolist() == pytest.approx([2] * 8, rel=0.2)
    assert board.exports <= 60


def test_polar_on_an_a2_has_no_simt(board, run):
    board.set(chip="Ascend910B4")
    tables, shown = run(POLAR, SMALL_POLAR | {"max_rounds=15": "max_rounds=7"})
    everything = tables["everything"]
    is_simt = everything["variant"].str.startswith("simt")
    assert set(everything["status"][is_simt]) == {"skipped"}
    assert everything["reason"][is_simt].str.contains("no SIMT unit").all()
    assert_timed_on_the_board(everything[~is_simt])
    assert tables["floor"]["floor_ratio"].count() == 8
    assert re.search(r"910B4\): nothing can be ranked, because simt was skipped .*no SIMT unit", shown)


def test_sparse_attention(board, run):
    board.set(kernel_us={"npu_fused_infer_attention_score": 200})
    tables, shown = run(ATTENTION, SMALL_ATTENTION | {"max_rounds=20": "max_rounds=7"})
    everything = tables["everything"]
    assert_timed_on_the_board(everything)
    assert everything["op"].nunique() == 6
    kernels = tables["attentions"].query("batch == 1").set_index("variant")["kernels"]
    assert kernels["vendor"] == ("SparseFlashAttention",)
    assert kernels["tiled(kv_splits=1)"] == ("attention_pack", "attention_tiles")
    assert kernels["tiled(kv_splits=4)"] == ("attention_pack", "attention_tiles", "attention_merge")
    assert set(everything.query("name == 'dense'")["kernels"]) == {("FusedInferAttentionScore",)}
    assert "Measured here on npu:0 (Ascend950PR_9589): sparse attention is" in shown
    assert "faster than dense at context 512 to 4,096." in shown
    assert "VNNI" not in shown
    assert "For GLM-5 at TP8, batch 32 and context 16,384, attention over all 78 layers" in shown


def test_tune_a_kernel(board, run):
    edits = {"tokens=512": "tokens=64, heads=8", "[16, 128, 256, 1024]": "[16, 32], heads=8"}
    # The search ends when it has tried every tiling, however slow the machine is.
    edits |= {'"quick": (8,': '"quick": (600,'}
    tables, shown = run("05_tune_a_kernel", edits | {"[4, 16, 64, 256]": "[16, 64]", "[2, 8, 32]": "[4, 8]"})
    assert tables["mistaken"]["status"].tolist() == ["wrong"]
    assert_timed_on_the_board(tables["elsewhere"])
    # One block has the fewest launches.
    tuned = tables["elsewhere"].query("variant != 'reference'")
    assert {(tiling["rows"], tiling["group"]) for tiling in tuned["tiling"]} == {(64, 8)}
    assert "7 tilings were tried, in a space of 8" in shown
    assert "(Ascend950PR_9589): use blocked(" in shown


def test_design_review(board, run):
    board.set(kernel_us={"polar_simd": 20, "polar_simt": 80})
    tables, shown = run("06_design_review", {"2**24, 4": "2**24, 2"})
    assert_timed_on_the_board(tables["measured"])
    assert tables["measured"].query("variant == 'simd'")["verdict"].tolist() == ["faster"] * 2
    assert "measured on npu:0 (Ascend950PR_9589)" in shown
    assert "Not settled for upstream's builds" in shown


def test_long_context(board, run):
    board.set(kernel_us={"npu_fused_infer_attention_score": 200, "sparse_flash_mla": 10})
    edits = {"[2**13, 2**16, 2**20], 3e9": "[512, 2**20], 5e7", "range(13, 21)": "(13, 20)"}
    models = {"Old": {"heads": 64, "dense": 3}, "New": {"heads": 64, "topk": 64, "csa": 1, "hca": 2}}
    tables, shown = run(LONG_CONTEXT, edits | {"max_rounds=10": "max_rounds=7"}, models=models)
    assert_timed_on_the_board(tables["results"])
    kernels = tables["results"].query("kv_len == 512").set_index("name")["kernels"]
    assert [name.split("_")[-1] for name in kernels["New: CSA"]] == [
        "QuantLightningIndexerV2",
        "SparseFlashMla",
    ]
    totals = tables["measured"].query("scope == 'model' and kv_len == 512").set_index("name")["time_us"]
    assert totals["Old"] == pytest.approx(600, rel=0.05)
    assert "Measured on npu:0 (Ascend950PR_9589) at TP8 and batch 1: of the models with a time, " in shown
    assert "New is fastest at 512 tokens (Old and New were skipped at 1M)" in shown


@pytest.mark.parametrize("name", [POLAR, ATTENTION, LONG_CONTEXT])
def test_a_gpu_accepts_every_tiling(name, monkeypatch):
    """There is no stand-in GPU, so this sweep only works out each tiling, at the notebook's own sizes."""

    def dry_row(case, variant):
        with aiming_at(Target("H100", None, 132, 1056, id, 227 * 1024, True)):
            kernel = find_kernel(type(case), variant.name, "cuda", case.op)
            tiling = kernel.launch(variant, case.op, case.check_inputs(case.outline(), None, False)).tiling
        row = {"case": repr(case), "op": case.op, "variant": variant.label, **case.columns(), "status": "ok"}
        row |= {"device": "cuda", "chip": "H100", "origin": "measured", "cache": "cold", "run": "one"}
        row |= dict.fromkeys(("time_us", "time_lo_us", "time_hi_us"), 5.0) | {"samples_us": [5.0] * 9}
        return row | {"definition": variant.definition, "tiling": tiling, "reason": "", "bytes": case.bytes}

    def dry_sweep(cases, variants, **_):
        chosen = [as_variant(variant, "sweep") for variant in as_list(variants)]
        jobs = product(cases if isinstance(cases, list) else [cases], chosen)
        return results_table(dry_row(case, variant) for case, variant in jobs)

    def small_loss(cases, *rest, real=pk.quantisation_loss):
        return real(pk.Pipeline(kv_len=8192, heads=8), *rest)

    doubles = {"sweep": dry_sweep, "quantisation_loss": small_loss}
    doubles["copy_floor"] = lambda results, effort=None: results.assign(floor_ratio=results["time_us"] / 4)
    for attribute, double in doubles.items():
        monkeypatch.setitem(vars(pk), attribute, double)
    monkeypatch.chdir(NOTEBOOKS)
    names = {}
    for cell in code_cells(name, {"device": "cuda"}, {}):
        exec(cell, names)
        plt.close("all")
    assert any(
        "warps" in tiling for tiling in names["results" if name == LONG_CONTEXT else "everything"]["tiling"]
    )
