import io

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import perfkit as pk
from perfkit.profiles.columns import kernel_table
from perfkit.profiles.passes import merge_passes

plt.switch_backend("agg")


def profile(*rows):
    """Back-to-back kernels of 100 µs, unless a row says otherwise."""
    usual = {"capture": "c", "device": "npu:0", "origin": "profile", "core": "AI_CORE", "duration_us": 100}
    filled = [
        usual | {"name": row.get("type"), "start_ns": place * 100_000} | row for place, row in enumerate(rows)
    ]
    return pk.Profile(kernel_table(pd.DataFrame(filled)))


@pytest.mark.parametrize(
    ("counters", "limit", "evidence"),
    [
        ({"aic_mac_ratio": 0.9, "aic_mte2_ratio": 0.8}, "cube", "aic_mac_ratio 0.90"),
        ({"aiv_vec_ratio": 0.75, "aiv_scalar_ratio": 0.95}, "vector", "aiv_vec_ratio 0.75"),
        ({"aic_mac_ratio": 0.84, "aic_mte2_ratio": 0.91}, "cube", "aic_mac_ratio 0.84"),
        ({"aic_mac_ratio": 0.72, "aic_mte2_ratio": 0.95}, "memory in", "aic_mte2_ratio"),
        ({"aic_fixpipe_ratio": 0.8}, "memory out", "aic_fixpipe_ratio"),
        ({"aiv_scalar_ratio": 0.9, "aiv_vec_ratio": 0.1}, "scalar", "aiv_scalar_ratio"),
        ({"aiv_vec_ratio": 0.4}, "latency", "no pipe"),
        (
            {"aic_time_us": 2, "aic_scalar_ratio": 0.99, "aiv_time_us": 99, "aiv_vec_ratio": 0.4},
            "latency",
            "aiv_vec",
        ),
        ({"aic_time_us": 30, "aic_mac_ratio": 0.9}, "core imbalance", "30.0 of the kernel's 100.0"),
        ({"aiv_time_us": 99, "aiv_vec_ratio": 0.9, "block_dim": 2}, "core imbalance", "2 block(s)"),
        ({"aic_time_us": 1, "aic_mac_ratio": 0.9, "duration_us": 4}, "latency", "average core"),
        ({"aic_mac_ratio": 0.0}, "unknown", "no pipe counters"),
    ],
)
def test_limits(counters, limit, evidence):
    (finding,) = profile({"type": "Op", **counters}).diagnose().itertuples()
    assert finding.limit == limit
    assert evidence in finding.evidence
    assert finding.advice


def test_conversions_are_charged_to_their_longer_neighbour():
    rows = (
        {"type": "Small", "duration_us": 99},
        {"type": "Cast"},
        {"type": "Main"},
        {"type": "Transpose"},
        {"type": "BroadcastTo", "duration_us": 98},
    )
    found = profile(*rows).diagnose().query("limit == 'casts and transposes'")
    assert found[["op", "calls", "total_us"]].to_numpy().tolist() == [["Main", 2, 200]]


def test_gaps_count_only_time_when_no_stream_runs():
    def gaps_us(*rows):
        return profile(*rows).diagnose().query("limit == 'launch gaps'")["total_us"].tolist()

    first, late = {"type": "A"}, {"type": "B", "start_ns": 400_000}
    assert gaps_us(first, late) == [300]
    assert gaps_us(first, {"type": "C", "start_ns": 0, "duration_us": 390, "stream": 2}, late) == []
    assert gaps_us(first, late | {"start_ns": 10**10}) == []


def test_summary_groups_by_shape_and_keeps_collectives_out_of_shares():
    rows = [{"type": "A", "input_shapes": shape} for shape in ("1", "1", "1", "2")]
    summary = profile(*rows, {"type": "hcom", "core": "COMMUNICATION", "duration_us": 900}).summary()
    assert summary[["op", "calls", "total_us"]].to_numpy().tolist() == [
        ["hcom", 1, 900],
        ["A", 3, 300],
        ["A", 1, 100],
    ]
    assert summary["share"].fillna(-1).tolist() == [-1, 0.75, 0.25]


def test_comparison_is_ranked_by_time_moved():
    before = profile(
        {"type": "Same"},
        {"type": "Slower"},
        {"type": "Gone", "duration_us": 500},
        {"type": "Reshaped", "input_shapes": "1", "duration_us": 9},
    )
    after = profile(
        {"type": "Same", "duration_us": 101},
        {"type": "Slower", "duration_us": 150},
        {"type": "Reshaped", "input_shapes": "2", "duration_us": 20},
    )
    assert after.compare(before)[["op", "status", "change_us"]].to_numpy().tolist() == [
        ["Gone", "gone", -500],
        ["Slower", "changed", 50],
        ["Reshaped", "new", 20],
        ["Reshaped", "gone", -9],
        ["Same", "same", 1],
    ]
    assert set(
        profile({"name": "Same"}).compare(profile({"type": "T", "name": "Same", "input_shapes": "1"}))[
            "status"
        ]
    ) == {"same"}
    with pytest.raises(pk.ContractError, match="different devices"):
        after.compare(profile({"type": "Same", "device": "cpu"}))


@pytest.mark.parametrize(
    ("kind", "shapes", "dtypes", "output", "case"),
    [
        ("Polar", "8,1;", "float32;float32", "8,1", pk.Polar((8, 1), ())),
        (
            "QuantLightningIndexer",
            "4,32,128;64,16,1,128;4,32;4,32;64,16,1;4;4;4,20",
            "int8;int8;float16;float16;float16;int32;int32;int32",
            "4,1,512",
            pk.Indexer(batch=4, kv_len=300, heads=32, topk=512, dtype="float16", quant="int8", page_size=16),
        ),
        (
            "KvQuantSparseFlashAttention",
            "2,1,8,576;2,300,1,656;2,300,1,656;2,1,1,64;;;;;",
            "bfloat16;float8_e4m3fn;float8_e4m3fn;int32;;;int32;int32;int32",
            "2,1,8,512",
            pk.SparseAttention(
                batch=2, kv_len=300, heads=8, topk=64, quant="fp8", layout_query="BSND", layout_kv="BSND"
            ),
        ),
    ],
)
def test_cases_match_types_exactly_and_run(kind, shapes, dtypes, output, case):
    row = {"type": kind, "input_shapes": shapes, "input_dtypes": dtypes, "output_shapes": output}
    captured = profile(row, row, row | {"type": "LightningIndexerGrad"}, row | {"type": f"My{kind}"})
    with pytest.warns(UserWarning, match=f"My{kind} is left out"):
        (found,) = captured.cases(kv_len=300)
    assert found.fields() == case.fields() | {"name": kind}
    assert found.check(found.inputs(), getattr(pk.ops, found.op)(**found.inputs())) < 0.01
    if kind != "Polar":
        with pytest.raises(pk.ContractError, match="kv_len"):
            profile(row).cases(kv_len=9999)


def test_passes_merge_by_launch_and_not_by_row():
    first = profile({"type": "A", "aic_mac_ratio": 0.1}, {"type": "B", "aic_mac_ratio": 0.2}).kernels
    second = profile(
        {"type": "B", "aic_l1_read_bw_gib_per_s": 2, "duration_us": 1},
        {"type": "A", "aic_l1_read_bw_gib_per_s": 1},
    ).kernels
    merged = merge_passes([first, second])
    assert merged[["aic_mac_ratio", "aic_l1_read_bw_gib_per_s", "duration_us"]].to_numpy().tolist() == [
        [0.1, 1, 100],
        [0.2, 2, 100],
    ]
    with pytest.raises(pk.CaptureError, match="differ in A"):
        merge_passes([first, second[:1]])


def test_the_example_is_marked_synthetic_everywhere(tmp_path):
    example = pk.read_profile(pk.write_example(tmp_path))
    one_file = pk.read_profile(next(tmp_path.rglob("op_summary*")))
    for table in (
        example.kernels,
        example.cores,
        example.summary(),
        example.diagnose(),
        example.compare(example),
        one_file.kernels,
    ):
        assert set(table["origin"]) == {"synthetic"}
    assert "[synthetic]" in pk.findings.diagnosis(example)
    pipes, balance, timeline = axes = [
        draw(example) for draw in (pk.plot.pipes, pk.plot.core_balance, pk.plot.timeline)
    ]
    for ax in axes:
        ax.figure.savefig(io.BytesIO())
        assert "SYNTHETIC" in ax.get_title("left")
    assert sorted(bar.get_height() for bar in balance.patches) == sorted(example.cores["time_us"])
    assert len(timeline.collections[0].get_paths()) == 15
    assert pipes.images[0].get_array().max() == 0.9
    plt.close("all")
    with pytest.raises(pk.ContractError, match="empty folder"):
        pk.write_example(tmp_path)


def test_comparison_sees_rare_slow_calls_and_does_not_invent_a_missing_time():
    usual = [{"type": "A"}] * 3
    assert (
        profile(*usual[1:], {"type": "A", "duration_us": 900}).compare(profile(*usual))["status"][0]
        == "changed"
    )
    row = profile({"type": "A", "duration_us": None}).compare(profile(*usual)).iloc[0]
    assert row["status"] == "unknown"
    assert row[["total_us", "change_us"]].isna().all()
