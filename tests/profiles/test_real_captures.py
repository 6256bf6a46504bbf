"""Real profiler output, against totals that were summed in exact arithmetic."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

import perfkit as pk

pytestmark = pytest.mark.filterwarnings("ignore:kernel_details.csv. row 17 has 31 cells")
OP_TYPES = {"AI_VECTOR_CORE": "vector", "MIX_AIC": "mix"}


@pytest.fixture(scope="module")
def corpus(shared):
    return shared / "profiles"


def top(table, by, value):
    totals = table.groupby(by)[value].sum()
    return (totals.idxmax(), totals.max()) if len(totals) else (None, None)


def figures(profile, kind, file):
    if kind == "simulator_instr":
        rows = profile.instructions[profile.instructions["core"] == file.parent.name]
        pipe, cycles = top(rows, "pipe", "cycles")
        return {
            "rows": len(rows),
            "total_cycles": rows["cycles"].sum(),
            "top_pipe": pipe,
            "top_pipe_cycles": cycles,
        }
    if kind == "msprof_op_pipe":
        cores = profile.cores
        longest = {f"max_{side}_time_us": cores[f"{side}_time_us"].max() for side in ("aic", "aiv")}
        counts = {f"{unit}_rows": (cores["unit"] == unit).sum() for unit in ("cube", "vector")}
        return counts | {name: None if pd.isna(value) else value for name, value in longest.items()}
    kernels = profile.kernels
    if kind == "msprof_op":
        assert kernels["type"].isna().all()
        kernels = kernels.assign(type=kernels["core"].map(OP_TYPES))
    collectives = kernels[kernels["core"].isin(["COMMUNICATION"])]
    found = {"kernel_rows": len(kernels), "total_duration_us": kernels["duration_us"].sum()}
    found |= {"communication_rows": len(collectives), "communication_us": collectives["duration_us"].sum()}
    for by in ("type", "name"):
        found[f"top_op_{by}"], found[f"top_op_{by}_total_us"] = top(kernels, by, "duration_us")
    return found | {"first_start_ns": kernels["start_ns"].min()}


@pytest.mark.parametrize("through", ["file", "folder"])
def test_every_expected_figure(corpus, through, subtests):
    folders = json.loads((corpus / "expected.json").read_text())
    assert len(folders) >= 17
    for folder, files in folders.items():
        for name, expected in files.items():
            with subtests.test(f"{folder}/{name}"):
                file = corpus / folder / name
                found = figures(
                    pk.read_profile(file if through == "file" else corpus / folder),
                    expected.pop("kind"),
                    file,
                )
                if folder == "torch-2023-memoryl0":
                    # Row 17 lost its duration, and these sums took its wait for one.
                    for figure in ("total_duration_us", "top_op_type_total_us", "top_op_name_total_us"):
                        expected[figure] -= 1.8414
                for figure, value in expected.items():
                    assert found[figure] == (
                        pytest.approx(value, abs=1e-6) if isinstance(value, float) else value
                    )


def test_the_whole_corpus_reads_as_its_separate_captures(corpus):
    whole = pk.read_profile(corpus)
    parts = [pk.read_profile(folder) for folder in corpus.iterdir() if folder.is_dir()]
    for table in ("kernels", "cores", "instructions"):
        assert len(getattr(whole, table)) == sum(len(getattr(part, table)) for part in parts)
    assert whole.diagnose()["capture"].nunique() == len(parts) - 1  # One has no kernel.


def test_every_capture_can_be_drawn_and_compared_with_itself(corpus):
    for folder in filter(Path.is_dir, corpus.iterdir()):
        profile = pk.read_profile(folder)
        for draw in (pk.plot.pipes, pk.plot.core_balance, pk.plot.timeline):
            assert "SYNTHETIC" not in draw(profile, ax=Figure().subplots()).get_title("left")
        changes = profile.compare(profile).query("status != 'same'")
        # One row of one capture has lost its duration.
        assert changes["status"].tolist() == (["unknown"] if folder.name == "torch-2023-memoryl0" else [])


def test_a_database_and_its_csv_agree(corpus):
    folder = corpus / "app-910b-l0-matmul-db"
    from_csv, from_db = (
        pk.read_profile(next(folder.rglob(name))).kernels for name in ("op_summary*", "*.db")
    )
    shared = [name for name in from_db if name in from_csv and name != "capture"]
    assert len(shared) == len(from_db.columns) - 1
    pd.testing.assert_frame_equal(
        from_csv[shared].drop(columns="wait_us"),
        from_db[shared].drop(columns="wait_us"),
        atol=6e-4,
        check_dtype=False,
    )
    assert from_csv["start_ns"].equals(from_db["start_ns"])


def test_what_was_not_recorded_is_missing(corpus):
    kernels = pk.read_profile(corpus / "app-910b-l0-matmul-db").kernels
    assert (
        kernels[["type", "core", "block_dim", "input_shapes", "aic_time_us", "aic_mac_time_us"]]
        .isna()
        .all(axis=None)
    )
    assert kernels["aic_mac_ratio"][0] == 0.034


@pytest.mark.parametrize(
    ("folder", "values"),
    [
        ("app-310b-lpnorm", {"aic_scalar_ratio": 0.764, "aiv_vec_time_us": 1.34, "input_formats": "ND"}),
        (
            "torch-910a-level1-cnn",
            {"aic_mte2_ratio": 0.901, "aiv_vec_ratio": 0.07, "input_dtypes": "float32"},
        ),
        (
            "torch-910b3-cann91-mlp",
            {"block_dim": 16, "aic_time_us": 5.512, "input_shapes": "32,1024;1024,1024;1024"},
        ),
        ("torch-910a-db", {"device": "npu:1", "input_shapes": "32,3,224,224", "core": "AI_CORE"}),
        (
            "op-2026-vector",
            {"device": "npu:14", "aiv_vec_time_us": 1.16, "aiv_mte2_active_bw_gib_per_s": 1.867915},
        ),
    ],
)
def test_one_set_of_names(corpus, folder, values):
    assert pk.read_profile(corpus / folder).kernels.iloc[0][list(values)].to_dict() == values


def test_a_mix_kernels_ratios_are_over_each_cores_own_time(corpus):
    core = pk.read_profile(corpus / "op-910b-mix-gemv").cores.iloc[1]
    assert core["aiv_mte2_ratio"] == pytest.approx(312.250549 / 386.785004)
    assert core["aiv_vec_fp32_ratio"] == pytest.approx(0.074550 * 494 / 386.785004)


def test_a_row_that_lost_a_cell_is_reported_and_not_shifted(corpus):
    with pytest.warns(UserWarning, match="row 17"):
        kernels = pk.read_profile(corpus / "torch-2023-memoryl0").kernels
    (row,) = kernels[kernels["start_ns"] == 1695115378795017500].itertuples()
    assert row.type == "FlashAttentionScore"
    assert pd.isna([row.duration_us, row.block_dim, row.input_shapes]).all()


@pytest.mark.parametrize(
    ("folder", "op", "limit"),
    [
        ("op-910b-mix-gemv", "FP32CMGemvAiv", "core imbalance"),
        ("op-2026-mix-sparse-attn", "unnamed kernel", "latency"),
        ("dsa-910c-rows", "LightningIndexer", "vector"),
        ("dsa-910c-rows", "SparseFlashAttention", "memory in"),
        ("torch-910b-cann83-llm", "ZerosLike", "memory out"),
        ("torch-910b-cann83-llm", "MatMulV3", "cube"),
        ("torch-910b-cann83-llm", "TensorMove", "memory in"),
        ("torch-2023-arithmetic", "ApplyAdamW", "memory in"),
        ("app-910b-l0-pypto", "PYPTO_mul_kernel_2d", "scheduling"),
        ("torch-910b3-cann91-mlp", "Gelu", "latency"),
        ("torch-910b3-cann91-mlp", None, "launch gaps"),
        ("torch-910a-level1-cnn", "StatelessDropOutGenMask", "AI CPU fallback"),
        ("torch-910a-level1-cnn", "MatMul", "casts and transposes"),
        ("app-310b-no-kernel", None, "no kernel ran"),
    ],
)
def test_diagnosis(corpus, folder, op, limit):
    found = pk.read_profile(corpus / folder).diagnose()
    assert limit in set(found[found["op"].isna() if op is None else found["op"].isin([op])]["limit"])


def test_with_no_counters_the_diagnosis_names_the_option(corpus):
    found = pk.read_profile(corpus / "torch-910b-level0-cnn").diagnose()
    assert set(found["limit"]) == {"unknown", "communication", "launch gaps", "casts and transposes"}
    assert found[found["limit"] == "unknown"]["advice"].str.contains("Level1").all()


def test_a_production_capture_becomes_cases(corpus):
    profile = pk.read_profile(corpus / "dsa-910c-rows")
    with pytest.warns(UserWarning, match="assume"):
        cases = profile.cases()
    sizes = [(type(case).__name__, case.batch, case.query_tokens, case.heads, case.topk) for case in cases]
    assert sizes == [
        ("Indexer", 5, 1024, 64, 2048),
        ("SparseAttention", 5, 1024, 128, 2048),
        ("Indexer", 4, 16384, 64, 2048),
        ("SparseAttention", 4, 16384, 8, 2048),
    ]
    assert all("assumed q_len and kv_len" in case.name for case in cases)
    cases = profile.cases(
        kv_len={1024: (900, 800, 700, 600, 500), 16384: 4096}, q_len={16384: 4096, 1024: 200}
    )
    assert [(case.name, case.longest_kv_len) for case in cases[1:3]] == [
        ("SparseFlashAttention", 900),
        ("LightningIndexer", 4096),
    ]
    with pytest.warns(UserWarning, match="fills 800 of"):
        profile.cases(kv_len=4096, q_len=200)


def test_a_gather_from_a_small_table_reads_it_only_once(corpus):
    findings = pk.read_profile(corpus / "torch-2023-arithmetic").diagnose()
    [gather] = findings[findings["input_shapes"] == "1024,12288;4,1024;1"].itertuples()
    # It writes four times the table's bytes, so reading and writing take 5/8 of twice the output.
    rate_gb_per_s = float(gather.evidence.split()[-2].replace(",", ""))
    assert (gather.limit, rate_gb_per_s) == ("memory out", pytest.approx(4161 * 5 / 8, rel=0.01))


def test_mindspores_database_is_found(corpus, tmp_path):
    (tmp_path / "ascend_mindspore_profiler_0.db").symlink_to(next(corpus.glob("torch-910a-db/**/*.db")))
    assert len(pk.read_profile(tmp_path).kernels) == 345


def test_a_databases_collectives_are_compared_and_it_is_not_counted_beside_its_csv(corpus, tmp_path):
    changes = pk.read_profile(corpus / "torch-910a-db").compare(
        pk.read_profile(corpus / "torch-910a-level1-cnn")
    )
    assert changes.iloc[0][["op", "status", "calls"]].tolist() == ["hcom_allReduce_", "changed", 4]

    (run,) = (corpus / "app-910b-l0-pypto").iterdir()
    (tmp_path / "ASCEND_PROFILER_OUTPUT").mkdir()
    (tmp_path / "ASCEND_PROFILER_OUTPUT/ascend_pytorch_profiler.db").symlink_to(next(run.glob("*.db")))
    (tmp_path / run.name).symlink_to(run)
    assert len(pk.read_profile(tmp_path).kernels) == 300


def test_a_database_is_left_untouched_and_a_cut_one_is_named(corpus, tmp_path):
    copy = tmp_path / "odd #name?.db"
    shutil.copyfile(next(corpus.glob("app-910b-l0-pypto/*/*.db")), copy)
    before = copy.read_bytes()
    assert len(pk.read_profile(copy).kernels) == 300
    assert (list(tmp_path.iterdir()), copy.read_bytes()) == ([copy], before)
    copy.write_bytes(before[: len(before) // 2])
    with pytest.raises(pk.ContractError, match="truncated"):
        pk.read_profile(copy)


def test_reading_needs_no_torch(corpus):
    code = (
        "import sys, perfkit; perfkit.read_profile(sys.argv[1]).diagnose(); assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code, corpus / "torch-910a-db"]).returncode == 0
