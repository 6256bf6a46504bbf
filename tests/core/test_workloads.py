import csv
from pathlib import Path

import openpyxl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk

WORKLOADS = Path(__file__).parents[2] / "data/workloads"
CLEAN = """name,op,kv_len,quant,causal,layout_kv,abs,angle
A,Indexer,8192,int8,false,TND,,
B,Polar,,,,,8x64,scalar
"""
CASES = [
    pk.Indexer(name="A", kv_len=8192, quant="int8", causal=False, layout_kv="TND"),
    pk.Polar((8, 64), (), name="B"),
]


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "cases.csv"
    path.write_bytes(text.encode(encoding))
    return pk.read_cases(path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("8192", "8192,0"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.upper(),
        CLEAN.replace("8192", "8.192E+03"),
        CLEAN.replace("kv_len", "KV Len").replace("TND", "tnd").replace("false", "0"),
        "Decode shapes, second draft\n\n" + CLEAN.replace("\n", "\n,,,,,,,\n\n"),
        CLEAN.replace("8x64", '"(8, 64)"').replace("scalar", "()") + "# the end, at last\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == CASES


def test_ragged_lengths(tmp_path):
    cases = read(tmp_path, 'op,q_len,kv_len,notes\nsparse_attention,2,"[300, 40]",any text\n')
    assert cases == [pk.SparseAttention(q_len=2, kv_len=(300, 40))]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("8192", '"8,192"'), "thousands mark.*line 2"),
        (CLEAN.replace("8192", "8.000"), "thousands mark"),
        (CLEAN.replace("8192", "8.19E+03"), "whole number"),
        (CLEAN.replace("8x64", '"(4,096, 64)"'), "thousands mark"),
        (CLEAN.replace("8x64", '"(4,512, 64)"'), "thousands mark"),
        (CLEAN.replace("8192", "(32 768)"), "thousands mark"),
        (CLEAN.replace("A,", "#A,"), "comment or a case"),
        (CLEAN.replace("8192", ""), "kv_len.*no default"),
        (CLEAN.replace("int8", "int4"), "quant.*int4.*line 2"),
        (CLEAN.replace("Polar", "Polr"), "'Polar'.*line 3"),
        (CLEAN.replace("quant", "qant"), "qant.*no such field"),
        (CLEAN.replace("abs", "kv_len"), "twice"),
        (CLEAN.replace("8x64", "(8, 64)"), "line 3 has more cells"),
        (CLEAN.replace(",op,", ",operator,"), "column 'op'"),
        (CLEAN.splitlines()[0], "at least one row"),
        ("op,kv_len,quant\nIndexer,81", "line 2 has 2 cells"),
        ('op,kv_len,name\nIndexer,8,"first\nIndexer,9,second\n', "line 3"),
        ("", "column 'op'"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, text, words):
    with pytest.raises(pk.ContractError, match=words):
        read(tmp_path, text)


def test_another_encoding_says_how_to_save(tmp_path):
    with pytest.raises(pk.ContractError, match="UTF-8"):
        read(tmp_path, CLEAN, "utf-32")


@pytest.mark.parametrize("name", ["written.csv", "written.xlsx"])
def test_a_users_operator(tmp_path, name):
    @pk.operator(reference=lambda x: x)
    def Mm(M: int, N: int, K: int = 8, dtype=torch.float32, eps: float = 1e-6, source: str = "none"):
        return {"x": torch.ones(M, N, dtype=dtype)}

    cases = read(tmp_path, "op,M,N,K,dtype,eps,source\nMm,1,2,3,bfloat16,1E-05,GLM 5\nMm,4,5,,,,007\n")
    assert cases == [Mm(1, 2, 3, torch.bfloat16, 1e-5, "GLM 5"), Mm(4, 5, source="007")]
    cases += [Mm(6, 7, source="=A1"), pk.Polar(4, 4)]
    pk.write_cases(cases, tmp_path / name)
    assert pk.read_cases(tmp_path / name) == cases
    with pytest.raises(pk.ContractError, match="line 2 has 3 cells"):
        read(tmp_path, "op,M,N,source\nMm,1,2")


@pytest.mark.parametrize(("name", "index_heads", "heads"), [("deepseek_v32", 64, 128), ("glm5", 32, 64)])
def test_model_workloads_have_the_models_sizes(name, index_heads, heads):
    cases = pk.read_cases(WORKLOADS / f"{name}.csv")
    assert {case.heads for case in cases if isinstance(case, pk.Indexer)} == {index_heads}
    assert {case.heads for case in cases if isinstance(case, pk.SparseAttention)} == {
        heads,
        heads // 8,
        heads // 16,
    }
    assert {(case.topk, case.q_len) for case in cases} == {(2048, q_len) for q_len in (1, 2, 4, 4096)}


def test_v4s_workload_has_each_models_modes_and_every_chip_takes_it():
    cases = pk.read_cases(WORKLOADS / "deepseek_v4.csv")
    attention = [case for case in cases if isinstance(case, pk.CompressedAttention) and "TP" not in case.name]
    assert {(case.name.split()[0], case.heads, case.mode, case.ratio, case.topk) for case in attention} == {
        ("V4-Flash", 64, "csa", 4, 512),
        ("V4-Flash", 64, "hca", 128, 0),
        ("V4-Flash", 64, "swa", 1, 0),
        ("V4-Pro", 128, "csa", 4, 1024),
        ("V4-Pro", 128, "hca", 128, 0),
    }
    for soc in ("Ascend910_9391", "Ascend950DT_9582"):
        for case in cases:
            case.check_inputs(case.outline(), soc, contents=False)


@given(
    st.from_regex(r"['=+@#a\-\", ;]{0,4}x", fullmatch=True).map(str.strip),
    st.lists(st.integers(0, 2000), max_size=3).map(tuple),
    st.sampled_from([None, "int8"]),
)
def test_written_cases_read_back_and_hold_no_formula(tmp_path_factory, name, sizes, quant):
    cases = [pk.Polar(sizes, (), name=name), pk.SparseAttention(kv_len=sizes or 7, quant=quant, causal=False)]
    pk.write_cases(cases, path := tmp_path_factory.mktemp("written") / "cases.csv")
    assert pk.read_cases(path) == cases
    with path.open(newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=+-@"))]
    with pytest.raises(pk.ContractError, match="new file"):
        pk.write_cases(cases[0], path)


def test_a_formula_with_no_value_is_not_read_as_the_default(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["op", "kv_len", "batch"], ["Indexer", 128, "=2*4"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "cases.xlsx")
    with pytest.raises(pk.ContractError, match="formula in C2 has no value"):
        pk.read_cases(tmp_path / "cases.xlsx")


@given(
    st.text(st.sampled_from("абвгдеёжПР解码长序列éüñαβ한글 a1"), min_size=1, max_size=12).filter(str.strip)
)
def test_utf_8_is_never_taken_for_gbk(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("text") / "cases.csv"
    path.write_text(f"op,kv_len,name\nIndexer,128,{name}\n", encoding="utf-8")
    assert pk.read_cases(path)[0].name == name.strip()
