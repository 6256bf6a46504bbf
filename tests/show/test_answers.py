"""The answers of notebooks 02, 03 and 04 read rightly, whatever the result. The numbers are made up."""

import re

import pandas as pd
import pytest
import torch

import perfkit as pk
from perfkit import findings
from perfkit.core.results import results_table
from perfkit.kernels.cpu.product import INT8_QUAD
from perfkit.operators.batch.cpu_gather import Format
from perfkit.profiles.columns import kernel_table
from perfkit.show.findings import sparsity

A5 = "Ascend950DT_9582"
CONTEXTS = [1000, 2000, 4000]


def sentences(answer):
    return re.split(r"(?<=\.)\s+", answer)


def decode_table(speedups=(0.5, 0.75, 1.25), batch=32, name="M", error=0.1):
    rows = pd.DataFrame({"kv_len": CONTEXTS, "speedup": speedups})
    rows = rows.assign(speedup_lo=rows["speedup"] - error, speedup_hi=rows["speedup"] + error, time_us=1)
    rows = rows.assign(
        name=name, batch=batch, variant="sparse", tensor_parallel=4, origin="predicted", chip=A5
    )
    return rows.assign(layers=1, step_us=1, cache_bytes=1, memory_share=1)


def step_table(verdict="faster", speedup=1.25, memory_share=0.5):
    rows = pd.DataFrame({"variant": ["dense", "sparse", "8-bit sparse"], "quant": [None, None, "fp8"]})
    rows = rows.assign(
        step_us=[9000, 5000, 4000], cache_bytes=[3e9, 4e9, 2e9], verdict=verdict, speedup=speedup
    )
    rows["memory_share"] = [0.1, memory_share, 0.1]
    return rows.assign(name="M", batch=32, kv_len=2000, layers=9)


def comparison(speedups=(2, 2, 2), device="cpu", wait_us=0, status="ok"):
    """Real verdicts, for made-up samples."""
    rows = []
    for kv_len, speedup in zip(CONTEXTS, speedups, strict=True):
        for name, time_us in (("old", 1000), ("new", 1000 / speedup)):
            row = {
                "case": f"{name} {kv_len}",
                "op": "any",
                "name": name,
                "kv_len": kv_len,
                "variant": "tiled",
            }
            row |= {
                "status": "ok",
                "device": device,
                "chip": "Chip",
                "origin": "measured",
                "run": "one",
                "reason": "",
            }
            if name == "new" and status != "ok":
                rows.append(row | {"status": status, "samples_us": [], "waits_us": []})
            else:
                samples_us = [time_us * (1 + n / 1e4) for n in range(12)]
                rows.append(row | {"time_us": time_us, "samples_us": samples_us, "waits_us": [wait_us] * 12})
    return pk.compare(results_table(rows), "old", by="name")


def sparse_answer(decode=None, step=None, dense=None, int8=None):
    defaults = [decode_table, step_table, comparison, comparison]
    given = [decode, step, dense, int8]
    tables = [make() if table is None else table for table, make in zip(given, defaults, strict=True)]
    said = sentences(findings.sparse_answer(*tables))
    assert len(said) == 5
    assert ["predicted" in sentence for sentence in said] == [True] * 3 + [False] * 2
    return said


@pytest.mark.parametrize(
    ("speedups", "error", "expected"),
    [
        ([0.5, 0.75, 1.25], 0.1, "from context 3,000 (range 2,600 to 3,400)"),
        ([0.5, 0.75, 1.25], 0.25, "from context 3,000 (range 2,000 to never)"),
        ([1.5, 2, 3], 0.1, "at every context"),
        ([1.05, 1.55, 3], 0.1, "from context 1,000 (range 1,000 to 1,100)"),
        ([0.2, 0.3, 0.4], 0.1, "at none of the contexts"),
        ([0.2, 0.45, 0.95], 0.1, "probably at none of the contexts (at best from 3,800)"),
        ([0.5, 2, 0.5], 0.1, "at some contexts but not at the longest"),
    ],
)
def test_the_predicted_crossover(speedups, error, expected):
    said = sparse_answer(decode_table(speedups, error=error))
    assert said[0].endswith(f"at TP4 and batch 32, sparse attention beats dense {expected} for M.")


def test_a_batch_that_reverses_the_answer_is_named():
    tables = [decode_table([2, 2, 2]), decode_table([2, 2, 2], name="N"), decode_table([0.1] * 3, batch=1)]
    assert "at every context for M and N; at batch 1 it wins at none" in sparse_answer(pd.concat(tables))[0]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({}, "1.25× faster for M; a rank's cache shrinks from 4 GB to 2 GB"),
        ({"verdict": "slower", "speedup": 0.5}, "2.00× slower"),
        ({"verdict": "unclear"}, "1.25× as fast (no clear difference)"),
        ({"memory_share": 1.2}, "from 4 GB (too large for the chip) to 2 GB"),
    ],
)
def test_the_predicted_step(step, expected):
    said = sparse_answer(step=step_table(**step))
    assert "5 ms sparse against 9 ms dense" in said[1]
    assert expected in said[2]


@pytest.mark.parametrize(
    ("measured", "expected"),
    [
        (
            {"speedups": [0.5, 2, 4]},
            "2.00× to 4.00× faster than dense at context 2,000 to 4,000, and 2.00× slower",
        ),
        ({"speedups": [0.5] * 3}, "is 2.00× slower than dense at context 1,000 to 4,000."),
        ({"speedups": [2, 1, 2]}, "at context 1,000 and 4,000, with no clear winner elsewhere."),
        ({"speedups": [1] * 3}, "is as fast as dense."),
        ({"wait_us": 900}, "is not clearly faster or slower than dense (the machine was busy)."),
        ({"status": "wrong"}, "was not timed beside dense (some rows have the status wrong)."),
        ({"device": "npu:0"}, "Measured here on npu:0 (Chip): sparse"),
    ],
)
def test_what_was_measured(measured, expected):
    said = sparse_answer(dense=comparison(**measured))[3]
    assert expected in said
    assert ("no evidence about an NPU" in said) == ("device" not in measured)


@pytest.mark.parametrize(
    ("has_vnni", "measured", "expected"),
    [
        (True, {}, "; it is faster because this CPU multiplies int8 directly, with AVX-512 VNNI."),
        (False, {"speedups": [0.5] * 3}, "; it is slower because this CPU has no AVX-512 VNNI"),
        (False, {}, "4,000; this CPU has no AVX-512 VNNI"),
        (True, {"speedups": [2, 0.5, 2]}, "2,000; this CPU multiplies"),
        (True, {"device": "cuda"}, "at context 1,000 to 4,000."),
        (True, {"status": "skipped"}, "status skipped)."),
    ],
)
def test_vnni_is_the_cause_only_of_what_it_explains(has_vnni, measured, expected, monkeypatch):
    monkeypatch.setattr(sparsity, "has_int8_product", lambda: has_vnni)
    assert expected in sparse_answer(int8=comparison(**measured))[4]


@pytest.mark.parametrize("has_vnni", [True, False])
def test_the_finding_detects_what_the_kernel_does(has_vnni, monkeypatch):
    monkeypatch.setattr("perfkit.kernels.cpu.product.HAS_INT8_UNITS", has_vnni)
    assert (Format.of(torch.int8, torch.int8).kind == INT8_QUAD) == has_vnni
    assert sparsity.has_int8_product() == has_vnni


def test_a_step_that_is_not_in_the_sweep_is_refused():
    with pytest.raises(pk.ContractError, match="also in decode"):
        sparse_answer(decode_table(batch=8))


def profile(*rows):
    usual = {"capture": "run", "device": "npu:0", "origin": "profile", "core": "AI_CORE", "duration_us": 100}
    usual |= {"type": "Op", "name": "Op", "input_shapes": "1,2;3;4;5", "input_dtypes": "float16"}
    return pk.Profile(kernel_table(pd.DataFrame([usual | row for row in rows])))


CUBE, VECTOR = {"aic_mac_ratio": 0.9, "duration_us": 300}, {"aiv_vec_ratio": 0.9}


@pytest.mark.parametrize(
    ("difference", "first", "second"),
    [
        ({"input_shapes": "1,2;3;9;5"}, "Op (1×2, 3, 4, …): cube", "Op (1×2, 3, 9, …): vector"),
        ({"input_dtypes": "int8"}, "Op (1×2, 3, …; float16): cube", "Op (1×2, 3, …; int8): vector"),
        ({"capture": "other"}, "in run on npu:0: cube", "in other on npu:0: vector"),
        ({"device": "npu:1"}, "in run on npu:0: cube", "in run on npu:1: vector"),
    ],
)
def test_two_findings_about_one_operator_say_what_differs(difference, first, second):
    lines = findings.diagnosis(profile(CUBE, VECTOR | difference)).splitlines()
    assert first in lines[0]
    assert second in lines[1]


def test_a_profiles_answer_is_about_one_capture():
    collective = {"core": "COMMUNICATION", "type": "hcom", "input_shapes": None, "duration_us": 5000}
    rows = (
        CUBE,
        VECTOR | {"type": "Small"},
        collective,
        {"capture": "other", "type": "Elsewhere", "duration_us": 350},
    )
    said = sentences(findings.profile_answer(profile(*rows), profile(CUBE | {"duration_us": 9000})))
    assert said[0].startswith("In run on npu:0, the busiest of")
    assert said[0].endswith("compute kernels take 400 µs.")
    assert "300 µs (75% of that) and is limited by the cube pipe; near the compute roof" in said[1]
    assert said[2].startswith("Small (1×2, 3, …) takes 100 µs")
    assert "communication in hcom takes 5,000 µs" in said[3]
    assert said[4].endswith("Op (1×2, 3, …), which went from 9,000 to 300 µs in total.")
    assert len(said) == 5


def test_a_profiles_answer_says_what_it_lacks(tmp_path):
    on_cpu = profile({"device": "cpu"})
    said = findings.profile_answer(on_cpu, on_cpu)
    for words in ("not from an NPU", "no pipe counters", "no kernel is known to have changed"):
        assert words in said
    assert "no kernel times" in findings.profile_answer(pk.Profile())
    assert "made-up" in findings.profile_answer(pk.read_profile(pk.write_example(tmp_path)))


def test_a_diagnosis_is_shown_whole_in_two_columns():
    table = profile(CUBE | {"type": "<b>"}, {"aic_mte2_ratio": 0.9}).diagnose()
    shown = table.head(2)._repr_html_()
    assert shown.count("<td") == 4
    assert "&lt;b&gt; (1×2, 3, …)" in shown
    for derived in (table[:0], table.isna(), table.astype(str)):
        assert "<th>input_shapes</th>" in derived._repr_html_()
    assert table["advice"][1] in shown
    assert table["advice"][1] in table[["op", "advice"]]._repr_html_()


def tiling_answer(verdicts, op="lightning_indexer"):
    prediction = pk.predict(pk.Indexer(kv_len=32768), soc=A5)
    rows = [("vendor", "same", 1), *((f"t{n}", *verdict) for n, verdict in enumerate(verdicts))]
    tilings = pd.DataFrame(rows, columns=["variant", "verdict", "speedup"]).astype({"speedup": float})
    tilings = tilings.assign(baseline="vendor", speedup_lo=0.9, speedup_hi=4)
    judged = pd.DataFrame({"op": [op, "other", "other"], "predicted_us": [110, 120, 170]})
    judged = judged.assign(
        product=prediction.plan.chip.product, time_us=100, predicted_lo_us=1, predicted_hi_us=200
    )
    judged = judged.assign(
        roofline_us=1, priors_us=1, code="stock", publisher="p", source="s", untimed_kernel=False
    )
    said = sentences(findings.tiling_answer(prediction, tilings, judged))
    assert len(said) == 5
    return said


def test_the_error_on_a_left_out_publisher_is_the_headline():
    said = tiling_answer([])
    assert said[0].startswith("With a whole publisher left out")
    assert "20% at the median and 60% at the 90th percentile" in said[0]
    assert said[1].endswith("the median error is 10%.")
    assert "None of those timings is of lightning_indexer" in tiling_answer([], op="other")[1]


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (
            [("faster", 1.5), ("faster", 2), ("unclear", 3)],
            "would help: t1 has a predicted speed-up of 2.00×",
        ),
        ([("unclear", 1.1), ("slower", 0.5)], "No other tiling is clearly faster, though t0"),
        ([("same", 1.01), ("slower", 0.5)], "No tiling one step from the vendor's is predicted to be faster"),
        ([("unclear", None)], "no other tiling to try"),
    ],
)
def test_the_best_tiling(verdicts, expected):
    assert expected in tiling_answer(verdicts)[4]
