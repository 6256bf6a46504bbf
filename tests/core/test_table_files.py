"""Workloads, kernel tables and published timings in other encodings, in workbooks and in archives."""

import csv
import io
import random
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import perfkit as pk
from perfkit.ascend.published import read_published
from perfkit.core import table_files

TIMINGS = Path(__file__).parents[2] / "data/published/timings.csv"
SAVES = [
    ("gbk", ""),
    *((encoding, mark) for encoding in ("utf-8", "utf-16-le", "utf-16-be") for mark in ("", "\ufeff")),
]
WORDS = [
    *("解码", "预填充", "长序列", "小批量", "注意力", "算子", "性能", "很慢", "待优化", "基线"),
    *("第二版", "昇腾", "（草稿）", "，需要复测", "慢", "上", "甲", "8×64"),
]
KERNELS = [
    ["Name", "Type", "Start Time(us)", "Duration(us)", "Input Shapes", "Note"],
    ["Add_1", "Add", "1780295077845342.431\t", "6.7", '"32,1024;1024"', "很慢"],
    ["Mul_1", "Mul", "1780295077845400.007\t", "1234", "N/A", ""],
]
WORKLOAD = [["name", "op", "kv_len", "causal"], ["长序列解码", "Indexer", 8192, False]]
LAUNCH = {
    "OpBasicInfo": [["Op Name", "Op Type", "Task Duration(us)", "Rated Freq"], ["加法", "vector", 9.5, 1650]],
    "PipeUtilization": [["block_id", "sub_block_id", "aiv_time(us)"], [0, "vector0", 8.5]],
}
READERS = [pk.read_cases, pk.read_profile, read_published]


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def save_text(path, rows, encoding="utf-8", mark="", **dialect):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((mark + as_text(rows, **dialect)).encode(encoding))
    return path


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    path.parent.mkdir(exist_ok=True)
    workbook.save(path)
    return path


def timings():
    return list(csv.reader(TIMINGS.read_text().splitlines()))[:4]


def random_table(rng):
    def words():
        return "".join(rng.choices(WORDS, k=rng.randint(1, 3)))

    count = rng.choice([1, 1, 2, 40])
    rows = rng.choice(
        [
            [["op", "tokens"], ["NormRope", rng.randrange(999)]],
            [["name", "op", "tokens"], *([words(), "NormRope", rng.randrange(99999)] for _ in range(count))],
            [["op", "tokens", "备注"], *(["NormRope", rng.randrange(9), words()] for _ in range(count))],
        ]
    )
    title = rng.choice([[], [], [[words()]]])
    return as_text(title + rows, delimiter=rng.choice(",;\t"), lineterminator="\n")


def text_read_from(path):
    (table,) = table_files.find_tables(path, "test", lambda names: "op" in names)
    return table.text().removeprefix("\ufeff")


@pytest.mark.parametrize(("encoding", "mark"), SAVES)
def test_short_files_give_their_text_back(tmp_path, encoding, mark):
    rng = random.Random(0)
    for _ in range(200):
        text = random_table(rng)
        (tmp_path / "cases.csv").write_bytes((mark + text).encode(encoding))
        assert text_read_from(tmp_path / "cases.csv") == text


@pytest.mark.parametrize(("encoding", "mark"), SAVES)
def test_one_note_anywhere_in_a_large_file(tmp_path, encoding, mark):
    start = "op,M,note\n" + "Mm,12345678,\n" * 10_000
    # The first offsets put the note across the end of a block. The second byte of 昇 in GBK is ASCII.
    for offset in [*range(2**17 - 5, 2**17 + 1), *random.Random(0).sample(range(2**17, 2**19), 3)]:
        text = start.ljust(offset, "x") + "昇腾很慢\n" + start * 2
        (tmp_path / "cases.csv").write_bytes((mark + text).encode(encoding))
        assert text_read_from(tmp_path / "cases.csv") == text


@pytest.mark.parametrize(("encoding", "mark"), SAVES)
@pytest.mark.parametrize(("suffix", "separator"), [("csv", ","), ("txt", "\t")])
def test_each_reader_takes_each_encoding(tmp_path, encoding, mark, suffix, separator):
    def save(name, rows):
        return save_text(tmp_path / f"{name}.{suffix}", rows, encoding, mark, delimiter=separator)

    assert pk.read_cases(save("cases", WORKLOAD)) == [
        pk.Indexer(name="长序列解码", kv_len=8192, causal=False)
    ]
    published = read_published(save("timings", [["已发表"], *timings()]))
    assert published["time_us"].tolist() == [16.2, 24.1, 20.7]
    expected = pk.read_profile(save_text(tmp_path / "plain/run.csv", KERNELS)).kernels.drop(columns="capture")
    assert expected["note"].iloc[0] == "很慢"
    # A repeated header takes the slower way of parsing.
    for rows in (KERNELS, [*KERNELS, KERNELS[0]]):
        for path in (save("run/kernel_details", rows), tmp_path / "run"):
            pd.testing.assert_frame_equal(pk.read_profile(path).kernels.drop(columns="capture"), expected)
    for name, rows in LAUNCH.items():
        save(f"op/{name}", rows)
    assert pk.read_profile(tmp_path / "op").cores[["name", "time_us"]].to_numpy().tolist() == [["加法", 8.5]]


def test_workbooks_read_like_text(tmp_path):
    rows = [["Shapes, second draft"], [], [None, *WORKLOAD[0]], [], [None, *WORKLOAD[1], "a note"]]
    path = save_workbook(tmp_path / "cases.XLSX", notes=[["nothing"]], cases=rows)
    assert pk.read_cases(path) == pk.read_cases(save_text(tmp_path / "cases.csv", WORKLOAD))
    with pytest.raises(pk.ContractError, match="line 4"):
        pk.read_cases(save_workbook(path, cases=[["two\nlines"], ["op", "kv_len"], [], ["Indexer", 0.5]]))

    header, *rows = timings()
    path = save_workbook(
        tmp_path / "t.xlsx", all=[header, *([*row[:3], float(row[3]), *row[4:]] for row in rows)]
    )
    pd.testing.assert_frame_equal(
        read_published(path), read_published(save_text(tmp_path / "t.csv", timings()))
    )

    expected = pk.read_profile(save_text(tmp_path / "text/run.csv", KERNELS).parent).kernels
    rows = [["Rank 0"], KERNELS[0], [], *([*row[:3], float(row[3]), *row[4:]] for row in KERNELS[1:])]
    kernels = pk.read_profile(save_workbook(tmp_path / "book/run.xlsx", kernels=rows).parent).kernels
    pd.testing.assert_frame_equal(kernels.assign(capture=expected["capture"]), expected)

    for name, rows in LAUNCH.items():
        path = save_workbook(tmp_path / f"op/{name}.xlsx", table=rows)
    assert pk.read_profile(path).kernels[["name", "aiv_time_us"]].to_numpy().tolist() == [["加法", 8.5]]


@pytest.mark.parametrize("name", ["kernel_details.xlsx", "analysis.xlsx", "analysis.txt"])
@pytest.mark.filterwarnings("ignore:.*rounded start times")
def test_a_saved_copy_with_rounded_starts_is_not_counted_twice(tmp_path, name):
    starts_us = [1780295077845342 + 37 * row for row in range(20)]
    save_text(
        tmp_path / "kernel_details.csv", [KERNELS[0][:4], *(["a", "A", f"{us}.431", 6.7] for us in starts_us)]
    )
    rounded = [KERNELS[0][:4], *(["a", "A", float(us // 10 * 10), 6.7] for us in starts_us)]
    copy = (
        save_workbook(tmp_path / name, all=rounded) if "xlsx" in name else save_text(tmp_path / name, rounded)
    )
    (tmp_path / "~$kernel_details.xlsx").write_bytes(b"lock")
    (tmp_path / "op_summary_notes.txt").write_text("not a table")
    assert pk.read_profile(tmp_path).kernels["start_ns"].tolist() == [us * 1000 + 431 for us in starts_us]
    with pytest.warns(UserWarning, match="rounded start times to 10 µs"):
        assert len(pk.read_profile(copy).kernels) == 20


def test_a_workbook_of_another_run_is_kept(tmp_path):
    save_text(tmp_path / "before.csv", [KERNELS[0][:4], ["a", "A", "1780295077845342.431", 6.7]])
    save_workbook(tmp_path / "after.xlsx", all=[KERNELS[0][:4], ["a", "A", 1780295077845440, 6.7]])
    assert pk.read_profile(tmp_path).kernels["capture"].sort_values().tolist() == ["after.xlsx", "before.csv"]


def test_full_width_letters_and_no_break_spaces(tmp_path):
    path = save_text(tmp_path / "cases.csv", [["ｏｐ", "kv_len"], ["Ｉｎｄｅｘｅｒ", 8]])
    assert pk.read_cases(path) == [pk.Indexer(kv_len=8)]
    header, row, *_ = timings()
    typed = [row[0].replace(" ", "\xa0"), row[1], "ｋｅｒｎｅｌ", "１６．２", *row[4:]]
    published = read_published(save_text(path, [header, row, typed]))
    assert published[["case", "timer", "time_us"]].drop_duplicates().to_numpy().tolist() == [
        [row[0], "kernel", 16.2]
    ]


def test_two_sheets_with_the_header_are_ambiguous(tmp_path):
    path = save_workbook(tmp_path / "book.xlsx", before=WORKLOAD + KERNELS, after=WORKLOAD + KERNELS)
    for read, given in ((pk.read_cases, path), (pk.read_profile, path), (pk.read_profile, tmp_path)):
        with pytest.raises(pk.ContractError, match="several sheets have the header: 'before', 'after'"):
            read(given)


def test_written_text_that_is_not_ascii_has_a_byte_order_mark(tmp_path):
    pk.write_cases(cases := [pk.Polar(4, 4, name="解码")], path := tmp_path / "cases.csv")
    assert path.read_text("utf-8").startswith("\ufeffop,")
    assert pk.read_cases(path) == cases


def test_cases_are_written_as_a_workbook(tmp_path):
    cases = [pk.Polar((8, 4), (), name="=1+1"), pk.Indexer(kv_len=64, causal=False, name="#N/A")]
    pk.write_cases(cases, path := tmp_path / "cases.xlsx")
    assert pk.read_cases(path) == cases
    assert {cell.data_type for row in openpyxl.load_workbook(path).active for cell in row if cell.value} == {
        "s"
    }
    for name, case in (("old.xls", cases[0]), ("broken.xlsx", pk.Polar(4, 4, name="a\nb"))):
        with pytest.raises(pk.ContractError, match=r"ends in \.csv"):
            pk.write_cases(case, tmp_path / name)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *(
            (f"run.{suffix}", "Unpack it")
            for suffix in ("zip", "tar", "tar.gz", "TGZ", "7z", "rar", "csv.gz")
        ),
        ("kernel_details.xls", r"Save it as \.xlsx"),
        ("kernel_details.xlsx", "workbook is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_says_what_to_do(tmp_path, name, words):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("kernel_details.csv", as_text(KERNELS))
    for read, path in [*((read, tmp_path / name) for read in READERS), (pk.read_profile, tmp_path)]:
        with pytest.raises(pk.ContractError, match=f"{name}.*{words}"):
            read(path)


def test_a_store_in_an_archive_is_refused_and_one_with_such_a_name_is_not(tmp_path):
    stored = Path(__file__).parents[1] / "stored"
    with pytest.raises(pk.ContractError, match="Unpack it"):
        pk.load(shutil.make_archive(tmp_path / "packed", "gztar", stored))
    assert len(pk.load(shutil.copy(stored / "results_v2.jsonl", tmp_path / "run.gz")))
