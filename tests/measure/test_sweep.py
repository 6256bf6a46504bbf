import dataclasses
import itertools
import math
import sys

import pytest
import torch

import perfkit as pk
from perfkit.core import registry
from perfkit.core.rules import Operator
from perfkit.workers import worker
from tests.brief import CASE, sweep


def test_the_table():
    cases = [CASE, pk.Indexer(kv_len=300, topk=16), pk.Pipeline(kv_len=300, topk=16, quant="int8")]
    results = sweep(cases, cache="cold")
    assert results["variant"].tolist() == ["reference", "vendor", "simd", "simt", *["reference", "tiled"] * 2]
    assert set(results[["status", "origin", "device", "timer", "cache"]].itertuples(index=False)) == {
        ("ok", "measured", "cpu", "wall", "cold")
    }
    simd, tiled = results.iloc[2], results.iloc[5]
    assert (simd["case"], simd["op"], simd["abs"], tiled["kv_len"]) == (repr(CASE), "polar", (64, 8), 300)
    assert simd["tiling"] == {"cores": 1, "tile": 8192, "reuse_trig": False}
    assert all(isinstance(value, int) for value in tiled["tiling"].values())
    assert len(simd["samples_us"]) == 8
    assert 0 < simd["time_lo_us"] <= simd["time_us"] <= simd["time_hi_us"]
    assert simd["gb_per_s"] == pytest.approx(CASE.bytes / simd["time_us"] / 1e3)
    assert simd["tflops"] == pytest.approx(CASE.flops / simd["time_us"] / 1e6)
    assert 0 < simd["max_error"] < 4e-7


def right_for(calls, afterwards):
    count = itertools.count()
    return lambda abs, angle: (torch.polar if next(count) < calls else afterwards)(abs, angle)


def zeroing(abs, angle):
    result = torch.polar(abs, angle)
    angle.numpy()[:] = 0
    return result


@pytest.mark.parametrize(
    ("make", "status", "words"),
    [
        (lambda: lambda abs, angle: torch.polar(abs, -angle), "wrong", "scaled error"),
        (lambda: lambda abs, angle: torch.empty(64, 8, dtype=torch.complex64), "wrong", "out"),
        (lambda: right_for(1, lambda abs, angle: torch.polar(abs, -angle)), "wrong", "scaled error"),
        (lambda: zeroing, "wrong", "changed its input angle"),
        (lambda: lambda abs, angle: 1 / 0, "failed", "ZeroDivisionError"),
        (lambda: lambda abs, angle: sys.exit(3), "failed", "SystemExit"),
        (lambda: right_for(20, lambda abs, angle: 1 / 0), "failed", "ZeroDivisionError"),
    ],
)
def test_a_bad_variant_gets_a_reason_and_no_time(make, status, words):
    pk.register(pk.Polar, "bad", make())
    results = sweep(CASE, ["simd", "bad", "simt"], effort=pk.Effort(min_rounds=15, max_rounds=15))
    bad = results.iloc[1]
    assert results["status"].tolist() == ["ok", status, "ok"]
    assert words in bad["reason"]
    assert math.isnan(bad["time_us"])
    assert bad["samples_us"] == []


@pytest.mark.parametrize("counters", [None, "pipe"])
def test_a_result_that_goes_wrong_in_one_timed_call_is_caught(counters):
    count = itertools.count()

    def late(abs, angle):
        is_due = torch.autograd._profiler_enabled() if counters else next(count) == 30
        return torch.polar(abs, -angle if is_due else angle)

    pk.register(pk.Polar, "late", late)
    results = sweep(
        CASE, ["late", "vendor"], counters=counters, effort=pk.Effort(min_rounds=31), cache="cold"
    )
    assert results["reason_code"].tolist() == ["wrong_result", ""]
    assert "timed call" in results["reason"][0]


def test_a_case_without_a_variant_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "KERNELS", [])
    with pytest.raises(pk.ContractError, match=r"pk\.register"):
        sweep(store=tmp_path / "run.jsonl")


def test_a_variant_cannot_pass_on_what_another_left_in_out():
    pk.register(pk.Polar, "idle", lambda abs, angle, out: out)
    assert sweep(pk.Polar((9,), (9,), preallocate=True), ["simd", "idle"])["status"].tolist() == [
        "ok",
        "wrong",
    ]


def test_rejected_and_skipped_rows():
    cases = [pk.Indexer(kv_len=9, heads=65), pk.Indexer(kv_len=9)]
    results = sweep(cases, ["tiled", "vendor", pk.Variant("tiled", key_tile=0)])
    assert results["status"].tolist() == ["rejected", "skipped", "rejected", "ok", "skipped", "rejected"]
    for reason, words in zip(results["reason"], ["head count", "only on npu", "key_tile"], strict=False):
        assert words in reason


@pytest.mark.parametrize(
    ("case", "variant", "budget_s", "words"),
    [
        (pk.Polar((2**22, 1), (2**22,)), "simd", math.inf, "GB of memory"),
        (pk.Indexer(batch=10**12, kv_len=10**6), "tiled", math.inf, "GB of memory"),
        (pk.Indexer(q_len=4096, kv_len=131072), "tiled", 0.1, "time budget of 0.1 s"),
        (pk.SparseAttention(q_len=256, kv_len=131072, topk=1), "dense", 0.2, "time budget"),
    ],
)
def test_too_large_is_skipped_before_allocating(case, variant, budget_s, words, monkeypatch):
    monkeypatch.delattr(pk.Case, "inputs")
    (row,) = sweep(case, variant, effort=pk.Effort(budget_s=budget_s), isolate=False).itertuples()
    assert row.status == "skipped"
    assert words in row.reason


def test_the_contract_is_checked_once_for_a_case(monkeypatch):
    checks, check = [], Operator.check
    monkeypatch.setattr(Operator, "check", lambda *args: checks.append(1) or check(*args))
    assert set(sweep(isolate=False)["status"]) == {"ok"}
    assert len(checks) == 1


def test_interleaved_cases_share_rounds_and_keep_their_order():
    cases = pk.grid(pk.Indexer, quant=[None, "int8"], kv_len=[20, 30])
    results = sweep(cases, "tiled", interleave="quant")
    assert results["case"].tolist() == list(map(repr, cases))
    assert results["run"].factorize()[0].tolist() == [0, 1, 0, 1]
    assert pk.compare(results.assign(variant=results["op"]), at="kv_len")["pairs"].tolist() == [8] * 4
    assert sweep(cases, "tiled", interleave=True)["run"].nunique() == 1


def test_a_registered_tiling_reaches_the_function_and_the_table():
    @dataclasses.dataclass
    class Chunks:
        rows: int = pk.knob(range(1, 65), default=4)

    seen = set()

    def chunked(abs, angle, tiling):
        seen.add(tiling.rows)
        return torch.cat([torch.polar(part, angle) for part in abs.split(tiling.rows)])

    pk.register(pk.Polar, "mine", lambda abs, angle: None)
    pk.register(pk.Polar, "mine", chunked, tiling=Chunks)
    results = sweep(CASE, ["mine", *pk.grid(pk.Variant, name="mine", rows=[16, 99])], isolate=False)
    assert results["tiling"].tolist() == [{"rows": 4}, {"rows": 16}, {"rows": 99}]
    assert (results["status"].tolist(), seen) == (["ok", "ok", "rejected"], {4, 16})
    assert CASE.check(CASE.inputs(), pk.ops.polar(**CASE.inputs(), variant="mine")) < 4e-7


def test_the_progress_bar_counts_cases(capsys, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    sweep([CASE, pk.Polar((2,), ())], "vendor", progress=True)
    assert "2/2" in capsys.readouterr().err


def test_grid_expands_lists_only():
    assert pk.grid(pk.Polar, abs=(2, 3), angle=[(3,), ()]) == [pk.Polar((2, 3), (3,)), pk.Polar((2, 3), ())]
    labels = [variant.label for variant in pk.grid(pk.Variant, name="simd", tile=[None, 8])]
    assert labels == ["simd", "simd(tile=8)"]


def test_the_copy_floor_is_for_timed_rows_of_this_chip():
    results = pk.copy_floor(sweep(CASE, ["simd", pk.Variant("simd", tile=0)]), pk.Effort(max_rounds=3))
    assert results["floor_ratio"][0] == results["time_us"][0] / results["floor_us"][0]
    assert math.isnan(results["floor_us"][1])
    with pytest.raises(pk.ContractError, match="measured on this"):
        pk.copy_floor(results.assign(chip="another"))


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda: sweep(cache="hot"), "cache"),
        (lambda: sweep(tags=3), "tags"),
        (lambda: sweep(tags={"commit": ["a"]}), "tags"),
        (lambda: sweep(reuse="yes"), "reuse"),
        (lambda: sweep(device="tpu"), "device"),
        (lambda: sweep(["polar"]), "cases"),
        (lambda: sweep(CASE, "smid"), "variant"),
        (lambda: sweep(CASE, pk.Variant("simd", tiles=8)), "tiles"),
        (lambda: sweep(CASE, ["simd", "simd"]), "variants"),
        (lambda: sweep(interleave="quant"), "interleave"),
        (lambda: pk.Effort(budget_s=math.nan), "budget_s"),
        (lambda: pk.Variant("simd", tile=[1, 2]), "tile"),
        (lambda: pk.register(pk.Polar, "simd", torch.polar), "name"),
        (lambda: pk.register(CASE, "mine", torch.polar), "case_type"),
        (lambda: pk.register(pk.Polar, "mine", torch.polar, tiling=dict), "tiling"),
        (lambda: pk.grid(pk.Indexer, kv_len=[]), "kv_len"),
        (lambda: pk.grid(pk.Indexer, kv_len=[1] * 1000, batch=[1] * 1000), "arguments"),
    ],
)
def test_bad_arguments_are_named(call, argument):
    with pytest.raises(pk.ContractError) as caught:
        call()
    assert caught.value.argument == argument


def test_a_variant_must_write_the_out_it_is_given():
    pk.register(pk.Polar, "elsewhere", lambda abs, angle, out: torch.polar(abs, angle))
    assert sweep(pk.Polar((9,), (9,), preallocate=True), "elsewhere")["status"].tolist() == ["wrong"]


def test_a_call_slower_than_the_budget_is_skipped_after_warm_up(monkeypatch):
    monkeypatch.setattr(worker, "warm_up", lambda *_: 6e6)
    (row,) = sweep(CASE, "vendor", isolate=False).itertuples()
    assert (row.status, row.reason) == ("skipped", "one call took 6 s, over the time budget of 5 s")


def test_a_pipeline_needs_one_family_for_both_stages_and_a_sweep_can_name_it():
    cases = pk.grid(pk.Pipeline, kv_len=64, topk=8, index_heads=3, heads=[3, 4])
    assert sweep(cases, "tiled")["status"].tolist() == ["rejected", "ok"]
    assert sweep(cases[1], "tiled", soc="950")["status"].tolist() == ["rejected"]


def test_a_recorded_tiling_can_be_passed_back():
    case = pk.Indexer(q_len=1100, kv_len=4, heads=1, topk=2)
    tiling = sweep(case, "tiled")["tiling"][0]
    assert sweep(case, pk.Variant("tiled", **tiling))[["status", "tiling"]].iloc[0].tolist() == ["ok", tiling]
