"""Folder layouts, spreadsheet round trips and damage, on small files written here."""

import csv
import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk

HEADER = [
    "Device_id",
    "Op Name",
    "OP Type",
    "Task Type",
    "Task Start Time(us)",
    "Task Duration(us)",
    "Input Shapes",
    "aiv_vec_ratio",
]
ROWS = [
    [
        "0",
        "aclnnAdd_Add",
        "Add",
        "AI_VECTOR_CORE",
        "1780295077845342.431\t",
        "6.700",
        '"32,1024;1024"',
        "0.279",
    ],
    ["0", "hcom_1", "hcom_", "HCCL", "1780295077845400.007\t", "1234.5", "N/A", "N/A"],
]
OUTPUT = "PROF_000001_a/mindstudio_profiler_output"


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else as_text([HEADER, *content])
        (folder / name).write_bytes(text.encode())
    return folder


def read(folder, text):
    return pk.read_profile(write(folder, {"op_summary_1.csv": text})).kernels


def with_commas(rows):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


CLEAN = as_text([HEADER, *ROWS])
LATER = [[*row[:4], row[4].replace("178", "179"), *row[5:]] for row in ROWS]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("1780295077845342.431", "1.780295077845342431E+15"),
        CLEAN.replace("\r\n", "\n\n"),
        as_text([HEADER, *ROWS], delimiter=";"),
        as_text([HEADER, *ROWS], delimiter="\t"),
        as_text([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
        as_text([HEADER, *with_commas(ROWS)], delimiter=";"),
        as_text([HEADER, *with_commas(ROWS)]),
        as_text([["Decode, rank 0"], [], HEADER, [""] * 8, ROWS[0], [" "], HEADER, ROWS[1], [""] * 8]),
        as_text([[cell.upper() for cell in HEADER], *ROWS]),
        as_text([[f" {cell} " for cell in row] for row in [HEADER, *ROWS]]),
        as_text([[*row, "", ""] for row in [HEADER, *ROWS]]),
        CLEAN.replace("N/A", "n/a").replace("HCCL", "hccl").replace('"""', '"'),
    ],
)
def test_spreadsheet_forms_give_the_same_table(tmp_path, text):
    expected = read(tmp_path, CLEAN)
    assert expected["start_ns"].tolist() == [1780295077845342431, 1780295077845400007]
    pd.testing.assert_frame_equal(read(tmp_path, text), expected)


@given(st.lists(st.integers(0, 2**62), min_size=1, max_size=8))
def test_start_times_are_exact(tmp_path_factory, starts_ns):
    rows = [
        [*ROWS[0][:4], f"{ns // 1000}.{ns % 1000:03}".rstrip("0").rstrip("."), *ROWS[0][5:]]
        for ns in starts_ns
    ]
    assert read(tmp_path_factory.mktemp("starts"), rows)["start_ns"].tolist() == starts_ns


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN[:-20], "truncated"),
        (CLEAN[: CLEAN.index("32,1024") + 4], "truncated"),
        (CLEAN[:40], "truncated"),
        (CLEAN.replace("1780295077845342.431", "1.780.295.077.845.340"), "no plain number"),
        (CLEAN.replace("1780295077845342.431", "1780295077845342431"), "no plain number"),
        (CLEAN[:90], "truncated within its header"),
        (CLEAN + ",Total,,,,1241.2,,\r\n", "total"),
        (CLEAN + ",Total,,,3560590155690742.438,1241.2,,\r\n", "last row is a total"),
        ("", "empty"),
        (CLEAN.replace("1780295077845342.431", "1.7803E+15"), "spreadsheet has rounded"),
        (CLEAN.replace("1234.5", '"1,234.5"'), "thousands mark, in duration_us.*1,234.5"),
        (CLEAN.replace("1234.5", '"1,234"'), "decimal or a thousands mark"),
        (CLEAN.replace("6.700", "#VALUE!"), "#VALUE!"),
        (CLEAN + ",,,,,1241.2,,\r\n", "total"),
        (CLEAN.replace("6.700", "6,700"), "row 2 has 9 cells"),
        (CLEAN.replace("aiv_vec_ratio", "Duration(us)"), "twice"),
    ],
)
def test_damage_is_named(tmp_path, text, words):
    with pytest.raises(pk.ContractError, match=words):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("files", "rows_by_capture"),
    [
        (
            {
                f"{OUTPUT}/op_summary_20260101000000.csv": ROWS[:1],
                f"{OUTPUT}/op_summary_20260102000000.csv": ROWS,
            },
            [2],
        ),
        (
            {
                "r/ASCEND_PROFILER_OUTPUT/kernel_details.csv": ROWS,
                f"r/{OUTPUT}/op_summary_20260101000000.csv": ROWS,
            },
            [2],
        ),
        ({f"rank{rank}/ASCEND_PROFILER_OUTPUT/kernel_details.csv": ROWS for rank in (0, 1)}, [2, 2]),
        (
            {f"{OUTPUT}/op_summary_1.csv": ROWS, f"{OUTPUT.replace('_a', '_b')}/op_summary_1.csv": LATER},
            [2, 2],
        ),
        (
            {
                "kernel_details.csv": ROWS,
                "Kernel_Details (1).CSV": ROWS,
                "op_summary_1.csv": ROWS,
                "._op_summary_1.csv": "x",
            },
            [2],
        ),
        ({"op_summary_20260101000000.csv": ROWS, "op_summary_20260102000000.csv": LATER}, [2, 2]),
        ({f"PROF_1/device_{index}/summary/op_summary_{index}_1.csv": ROWS for index in (0, 1)}, [2, 2]),
    ],
    ids=["exported twice", "two forms", "ranks", "processes", "loose copies", "loose runs", "old layout"],
)
def test_each_run_is_counted_once(tmp_path, files, rows_by_capture):
    assert (
        pk.read_profile(write(tmp_path, files)).kernels.groupby("capture").size().tolist() == rows_by_capture
    )


def test_slices_join_in_number_order_and_a_missing_one_is_an_error(tmp_path):
    def row(number):
        return [[*ROWS[0][:5], str(number), *ROWS[0][6:]]]

    files = {f"{OUTPUT}/op_summary_slice_{n}_202601020000{n:02}.csv": row(n) for n in range(12)}
    write(tmp_path, files | {f"{OUTPUT}/op_summary_slice_3_20260101000000.csv": row(99)})
    assert pk.read_profile(tmp_path).kernels["duration_us"].tolist() == list(range(12))
    next(tmp_path.rglob("*slice_5*")).unlink()
    with pytest.raises(pk.ContractError, match="slice 5"):
        pk.read_profile(tmp_path)


def test_an_op_tree_of_several_kernels_with_950_columns(tmp_path):
    basic = "Op Name,Op Type,Task Duration(us),Block Dim,Device ID,Rated Freq,\n{},vector,10,1,{},1650,\n"
    pipes = "block_id,sub_block_id,aiv_time(us),aiv_vec_time(us),aiv_vec_ratio,aiv_vec_simt_vf_ratio,\n"
    pipes += "0,vector0,8,{},0,0.5,\n"
    launches = [(0, "Polar", 0, 2), (0, "Polar", 1, 4), (1, "Cast", 0, 8)]
    for device, name, launch, busy_us in launches:
        files = {"OpBasicInfo": basic.format(name, device), "PipeUtilization": pipes.format(busy_us)}
        write(
            tmp_path / f"OPPROF_1/device{device}/{name}/{launch}",
            {f"{k}_20260101000000123.csv": v for k, v in files.items()},
        )
    profile = pk.read_profile(tmp_path)
    found = profile.kernels[["device", "name", "aiv_vec_ratio", "aiv_vec_simt_vf_ratio"]].to_numpy().tolist()
    assert found == [["npu:0", "Polar", 0.25, 0.5], ["npu:0", "Polar", 0.5, 0.5], ["npu:1", "Cast", 1, 0.5]]
    assert profile.cores["launch"].tolist() == ["device0/Polar/0", "device0/Polar/1", "device1/Cast/0"]
    assert profile.summary()[["capture", "op", "calls"]].to_numpy().tolist() == [
        ["OPPROF_1", "Polar", 2],
        ["OPPROF_1", "Cast", 1],
    ]
    assert profile.diagnose()["limit"].tolist() == ["latency", "core imbalance"]


def test_folders_with_nothing_to_read_each_say_why(tmp_path):
    with pytest.raises(FileNotFoundError):
        pk.read_profile(tmp_path / "absent")
    with pytest.raises(pk.ContractError, match="no profile found"):
        pk.read_profile(write(tmp_path, {"notes.csv": "a,b\n"}))
    with pytest.raises(pk.ContractError, match=r"msprof --export=on --output=.*PROF_2"):
        pk.read_profile(write(tmp_path, {"PROF_2/device_0/data/stars.slice_0": "raw"}))
    with pytest.warns(UserWarning, match="PROF_2 is left out"):
        pk.read_profile(write(tmp_path, {f"{OUTPUT}/op_summary_1.csv": ROWS}))


def test_a_header_alone_is_a_capture_with_no_kernel(tmp_path):
    read(tmp_path, [])
    assert pk.read_profile(tmp_path).diagnose()["limit"].tolist() == ["no kernel ran"]


@pytest.mark.parametrize(
    ("files", "rows_by_capture"),
    [
        ({"kernel_details.csv": ROWS, f"{OUTPUT}/op_summary_1.csv": ROWS}, [2]),
        ({"torch/kernel_details.csv": ROWS, "msprof/op_summary_1.csv": ROWS}, [2]),
        ({"kernel_details_top.csv": ROWS[:1], "op_summary_1.csv": ROWS}, [2]),
        ({"summary/before.csv": ROWS, "summary/after.csv": LATER[:1]}, [1, 2]),
        (
            {f"ASCEND_PROFILER_OUTPUT/kernel_details_{n}.csv": rows for n, rows in enumerate([ROWS, LATER])},
            [2, 2],
        ),
        (
            {
                f"rank{rank}_op_summary_slice_{n}_20260101000000.csv": [rows[n]]
                for rank, rows in enumerate([ROWS, LATER])
                for n in (0, 1)
            },
            [2, 2],
        ),
        (
            {
                f"{OUTPUT}/op_summary_slice_{n}_2026010{day}00000{n}.csv": ROWS[:1]
                for day in (1, 2)
                for n in range(4 - day)
            },
            [2],
        ),
    ],
    ids=[
        "beside its folder",
        "two folders",
        "extract",
        "renamed",
        "ranks in one folder",
        "sliced ranks",
        "stale slice",
    ],
)
def test_rearranged_files_lose_and_repeat_nothing(tmp_path, files, rows_by_capture):
    assert (
        pk.read_profile(write(tmp_path, files)).kernels.groupby("capture").size().tolist() == rows_by_capture
    )


def test_a_linked_rank_is_read_and_a_loop_is_not(tmp_path):
    write(tmp_path, {"all/rank0/kernel_details.csv": ROWS, "elsewhere/kernel_details.csv": LATER})
    (tmp_path / "all/rank1").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "all/rank0/up").symlink_to(tmp_path / "all")
    assert pk.read_profile(tmp_path / "all").kernels["capture"].tolist() == ["rank0"] * 2 + ["rank1"] * 2


def test_a_310p_launch_has_no_block_columns(tmp_path):
    files = {
        "OpBasicInfo.csv": "Op Name,Op Type,Task Duration(us),Block Dim,Rated Freq,\nAdd,vector,9,1,1080,\n",
        "PipeUtilization (1).csv": "aic_time(us),aic_total_cycles,aic_vec_ratio,\n8,8640,0.9,\n",
        "L2Cache.csv": "aic_l2_cache_hit_rate(%),\n88.0,\n",
    }
    kernel = pk.read_profile(write(tmp_path, files)).kernels.iloc[0]
    assert kernel[["aiv_vec_ratio", "aic_l2_cache_hit_rate_percent"]].tolist() == [0.9, 88]
    with pytest.raises(pk.ContractError, match="truncated"):
        pk.read_profile(write(tmp_path, {"Memory.csv": "aic_time(us),\n8,\n8,\n"}))


def test_a_users_own_column_may_hold_anything(tmp_path):
    text = as_text([[*row, note] for row, note in zip([HEADER, *ROWS], ["Note", "slow", "2"], strict=True)])
    assert read(tmp_path, text)["note"].tolist() == ["slow", "2"]


def test_junk_dtypes_of_triton_launches_do_not_split_a_summary(tmp_path):
    # The first is from a real capture.
    dtypes = ["1769422848;65535;INT32", "-1207959552;0;INT32", "1769422848;65535;INT64"]
    rows = [[*ROWS[0], dtype] for dtype in dtypes]
    (tmp_path / "op_summary_1.csv").write_text(as_text([[*HEADER, "Input Data Types"], *rows]))
    summary = pk.read_profile(tmp_path).summary()
    assert summary[["input_dtypes", "calls"]].to_numpy().tolist() == [[";;int32", 2], [";;int64", 1]]


def test_a_short_row_never_keeps_a_duration(tmp_path):
    lost_duration, lost_type = ([*ROWS[0][:cell], *ROWS[0][cell + 1 :]] for cell in (5, 2))
    with pytest.warns(UserWarning, match="row [23] has 7 cells"):
        kernels = read(tmp_path, [lost_duration, lost_type, ROWS[1]])
    assert kernels["duration_us"].fillna(-1).tolist() == [1234.5, -1]


def test_an_old_launch_has_no_clock_columns(tmp_path):
    files = {
        "OpBasicInfo.csv": "Op Name,Op Type,Task Duration(us),Block Dim,Note,\nk,vector,9,1,slow,\n",
        "PipeUtilization.csv": "block_id,sub_block_id,aiv_time(us),aiv_vec_ratio,\n0,vector0,6,0.2,\n",
    }
    profile = pk.read_profile(write(tmp_path, files))
    assert (profile.kernels["duration_us"].tolist(), len(profile.cores)) == ([9], 1)


def test_a_table_of_totals_is_named(tmp_path):
    write(tmp_path, {"a.csv": "OP Type,Core Type,Count,Total Time(us)\nAdd,AI_CORE,2,9\n"})
    for path in (tmp_path, tmp_path / "a.csv"):
        with pytest.raises(pk.ContractError, match=r"op_statistic table.*Pass kernel_details"):
            pk.read_profile(path)


def test_a_simulators_source_lines_alone_are_no_empty_capture(tmp_path):
    write(tmp_path, {"code_exe.csv": "code,call_count,cycles\nadd.cpp:3,1,20\nadd.cpp:7,1,900\n"})
    assert pk.read_profile(tmp_path).diagnose()["evidence"][0].endswith("add.cpp:7 900, add.cpp:3 20")
