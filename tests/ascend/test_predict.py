import dataclasses
import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit import Indexer, Polar, SparseAttention
from perfkit.operators.attention.reference import AttentionCall

A3, A5 = "Ascend910_9391", "Ascend950DT_9582"
SIMT, SIMD = (pk.Variant("vendor", build=build) for build in ("simt", "simd"))
socs = st.sampled_from([A3, A5, "Ascend910B4", "Ascend950PR_957d"])
cases = st.builds(
    lambda kind, **fields: kind(**fields),
    st.sampled_from([Indexer, SparseAttention]),
    batch=st.integers(1, 200),
    q_len=st.integers(1, 40),
    kv_len=st.integers(1, 400_000),
    heads=st.sampled_from([8, 32, 64]),
    quant=st.sampled_from([None, "int8"]),
)
DECODE = SparseAttention(batch=8, kv_len=8192, heads=8)


def time_us(case, variant="vendor", soc=A5, **options):
    return pk.predict(case, variant, soc, **options).time_us


def width(found):
    return found.hi_us / found.time_us


@given(cases, socs)
def test_a_prediction_is_consistent_and_never_beats_the_roofline(case, soc):
    found, chip = pk.predict(case, soc=soc), pk.chip(soc)
    assert 0 < found.lo_us < found.time_us < found.hi_us < math.inf
    assert found.pipes[found.bound] == max(found.pipes.values())
    assert found.pipes[found.bound] < found.time_us - found.fixed_us
    if found.plan.steps == 1:
        assert found.time_us == pytest.approx(sum(found.parts.values()))
    else:
        assert found.time_us < sum(found.parts.values())
    assert sum(found.parts.values()) == pytest.approx(found.fixed_us + sum(found.pipes.values()))
    assert found.time_us > case.bytes / chip.hbm_gb_per_s / 1e3
    assert found.lo_us >= case.flops / chip.cube_tflops / (2 if case.quant else 1) / 1e6


@given(cases, socs)
def test_more_work_is_never_faster_and_a_better_chip_never_slower(case, soc):
    chip, base_us = pk.chip(soc), time_us(case, soc=soc)
    assert time_us(dataclasses.replace(case, heads=64), soc=soc) >= base_us
    assert time_us(dataclasses.replace(case, batch=4 * case.batch + 100), soc=soc) > base_us
    for figure in ("hbm_gb_per_s", "clock_mhz"):
        assert time_us(case, soc=pk.chip(chip, **{figure: 2 * getattr(chip, figure)})) < base_us


@pytest.mark.parametrize(
    ("kind", "soc", "steps"),
    [(SparseAttention, A3, True), (SparseAttention, "Ascend910B4", True), (Indexer, A3, False)]
    + [(Indexer, soc, True) for soc in (A5, "Ascend950DT_9571", "Ascend950DT_9591")],
)
def test_the_staircase_follows_the_core_count(kind, soc, steps):
    cores = pk.chip(soc).cube_cores
    under, full, over = (
        time_us(kind(batch=cores + more, kv_len=65536, heads=32), soc=soc) for more in (-1, 0, 1)
    )
    assert full / under < 1.1
    assert (over / full > 1.25) == steps


def test_gather_cost_falls_with_larger_transfers_and_with_reuse():
    by_block = [
        time_us(SparseAttention(kv_len=9000, heads=8, topk=2048 // size, block_size=size), soc=A3)
        for size in (1, 2, 4)
    ]
    assert by_block[0] > by_block[1] > by_block[2]
    drafts = SparseAttention(batch=24, q_len=4, kv_len=65536, heads=8)
    assert time_us(dataclasses.replace(drafts, selection="shared")) < time_us(drafts)
    assert time_us(Indexer(kv_len=65536, page_size=16)) > time_us(Indexer(kv_len=65536))


def test_what_ifs_move_the_time_the_right_way():
    assert (
        time_us(Indexer(kv_len=131072), pk.Variant("vendor", split_keys=True))
        < time_us(Indexer(kv_len=131072)) / 3
    )
    decode = SparseAttention(kv_len=9000, heads=16)
    assert time_us(decode, pk.Variant("vendor", kv_splits=8)) < 0.6 * time_us(decode)
    deep = Polar((8,) * 8, (8,) * 8)
    assert time_us(deep, pk.Variant("vendor", merge_axes=True)) < time_us(deep) / 1.5
    row = Polar((2**18, 64), (64,))
    assert time_us(row, pk.Variant("vendor", build="simd", reuse_trig=True)) < time_us(row, SIMD)


def test_event_time_is_the_longer_of_the_hosts_and_the_devices():
    gap_us = pk.Calibration.published().constants["A2/A3"]["event_us"]
    for batch, is_host_bound in ((1, True), (32, False)):
        case = Indexer(batch=batch, kv_len=32768, heads=32)
        kernel, graph, event = (
            pk.predict(case, soc=A3, timer=timer) for timer in ("kernel", "graph", "event")
        )
        assert graph.time_us - kernel.time_us == pytest.approx(gap_us)
        assert (event.host_us > graph.time_us) == is_host_bound
        assert event.time_us == max(event.host_us, graph.time_us)
        assert event.time_us - event.fixed_us == pytest.approx(kernel.time_us - kernel.fixed_us)
    assert {pk.predict(case).timer for case in (DECODE, Indexer(kv_len=9), Polar(4, 4))} == {"kernel"}


def test_a_pipeline_takes_the_time_of_its_stages_and_one_pair_of_events():
    case, limited = pk.Pipeline(batch=16, kv_len=32768, heads=16), pk.Variant("vendor", cores=8)
    for variant in ("vendor", limited):
        found = pk.predict(case, variant, A3)
        stages_us = [time_us(stage, variant, A3) for stage in (case.indexer, case.attention)]
        assert [stage.time_us for stage in found.stages] == stages_us
        assert (
            found.time_us == pytest.approx(sum(stages_us)) == pk.predictions(case, variant, A3)["time_us"][0]
        )
        assert found.lo_us < found.time_us < found.hi_us
    gap_us = pk.Calibration.published().constants["A2/A3"]["event_us"]
    assert time_us(case, soc=A3, timer="graph") - time_us(case, soc=A3) == pytest.approx(gap_us)
    on_950 = pk.predict(case, soc=A5)
    assert [each.calibrated for each in (pk.predict(case, soc=A3), on_950, *on_950.stages)] == [
        *(True, False, True, False)
    ]
    assert "For sparse_flash_attention: Uncalibrated" in repr(on_950)


@pytest.mark.parametrize(
    ("case", "variant", "soc", "cause"),
    [
        (Polar((2**20,), (1,)), SIMT, A5, "no timing"),
        (Polar((2**20,), (1,)), SIMD, A5, "no timing"),
        (SparseAttention(kv_len=9000, quant="int8"), "vendor", A3, "is from Ascend910_9391"),
        (DECODE, "vendor", "Ascend910_9392", "is from Ascend910_9392"),
        (DECODE, "vendor", pk.chip(A3, clock_mhz=1700), "clock_mhz=1700"),
        (DECODE, pk.Variant("vendor", key_tile=496), A3, "no kernel with this tiling"),
        (Indexer(kv_len=9000, quant="fp8"), "vendor", A5, "no timing"),
        (SparseAttention(kv_len=9000, quant="fp8"), "vendor", A5, "only 1"),
        (SparseAttention(kv_len=9000, heads=8, batch=32), "vendor", A5, "only 1"),
        (Indexer(kv_len=2_000_000, heads=32), "vendor", A3, "kv_len is 2000000"),
        (Indexer(kv_len=65536, q_len=32768), "vendor", A3, "q_len is 32768"),
        (Indexer(kv_len=65536, heads=32), pk.Variant("vendor", split_keys=True), A5, "split_keys"),
        (DECODE, pk.Variant("vendor", head_tile=4), A3, "sharing a token"),
        (DECODE, pk.Variant("vendor", kv_splits=2), A3, "splitting a token's keys"),
        (Indexer(batch=8, kv_len=65536, heads=32, page_size=16), "vendor", A5, "page_size is 16"),
        (SparseAttention(q_len=20000, kv_len=20000, heads=8), "vendor", A3, "q_len is 20000"),
        (Polar((2**16,), (2**16,)), "vendor", "Ascend910B4", "elements is 65536"),
        (Polar((2**18, 64), (64,)), "vendor", "Ascend910B4", "angle broadcast"),
        (Polar((64,), (2**18, 64)), "vendor", "Ascend910B4", "abs broadcast"),
    ],
)
def test_uncalibrated_predictions_are_wide_and_say_why(case, variant, soc, cause):
    found = pk.predict(case, variant, soc)
    assert not found.calibrated
    assert width(found) > 1.1 * width(pk.predict(DECODE, soc=A3))
    assert cause in found.caveat
    assert found.caveat in repr(found)


@pytest.mark.parametrize(
    ("fields", "tiling", "cause"),
    [
        ({"selection": "shared"}, {}, "selection='shared'"),
        ({"page_size": 16}, {}, "page_size=16"),
        ({"topk": 4096}, {}, "selected_keys is 4096"),
        ({}, {"cores": 12}, "cores is 12"),
    ],
)
def test_a_small_difference_from_the_timings_is_named(fields, tiling, cause):
    timed = pk.predict(DECODE, soc=A3)
    found = pk.predict(dataclasses.replace(DECODE, **fields), pk.Variant("vendor", **tiling), A3)
    assert (timed.caveat, found.calibrated) == ("", True)
    assert cause in found.caveat


def test_an_override_that_changes_nothing_is_the_vendors_kernel():
    assert width(pk.predict(DECODE, pk.Variant("vendor", key_tile=512), A3)) == width(
        pk.predict(DECODE, soc=A3)
    )


@pytest.mark.parametrize("selection", ["random", "recent", "shared"])
@pytest.mark.parametrize("heads", [8, 128])
def test_neither_time_nor_interval_outruns_hbm(selection, heads):
    chip = pk.chip("Ascend910B4", hbm_gb_per_s=100)
    case = SparseAttention(
        batch=400, q_len=16, kv_len=65536, heads=heads, topk=512, block_size=4, selection=selection
    )
    found = pk.predict(case, soc=chip)
    assert found.time_us > case.bytes / chip.hbm_gb_per_s / 1e3
    floor_us = (case.bytes - chip.l2_bytes) / chip.hbm_gb_per_s / 1e3
    assert found.lo_us == pytest.approx(max(floor_us, found.time_us / width(found)))
    assert found.draws_us.min() >= floor_us * (1 - 1e-9)


def test_cores_that_share_a_token_pay_to_exchange_its_keys():
    alone, shared = (pk.predict(SparseAttention(batch=8, kv_len=8192, heads=n), soc=A5) for n in (64, 128))
    assert ("transfer", "exchanging keys") not in alone.parts
    assert shared.pipes["transfer"] > 0.65 * alone.pipes["transfer"]


@pytest.mark.parametrize(("soc", "step_keys"), [(A3, 512), (A5, 128)])
@pytest.mark.parametrize("kind", [Indexer, SparseAttention, pk.DenseAttention])
def test_a_key_that_starts_a_second_step_saves_no_time(kind, soc, step_keys):
    full, over = (time_us(kind(batch=5, kv_len=step_keys + more, heads=64), soc=soc) for more in (0, 1))
    assert over > full


def test_a_second_row_shortens_the_merge_of_the_first():
    one, two = (pk.predict(Indexer(q_len=q_len, kv_len=8192), soc=A3) for q_len in (8, 9))
    merging = ("vector", "merging splits")
    assert one.parts[merging] - two.parts[merging] > one.time_us - two.time_us > 0


def test_a_row_says_that_its_case_does_not_fit_in_memory():
    results = pk.predictions(pk.grid(Indexer, batch=[8, 256], kv_len=600_000), soc="Ascend910B4")
    assert ["more than the chip's" in reason for reason in results["reason"]] == [False, True]


def test_nothing_limits_a_case_without_work():
    assert {pk.predict(case).bound for case in (Polar((0,), (1,)), Indexer(q_len=0, kv_len=9))} == {"none"}


def test_given_indices_are_read_once_and_counted_as_they_overlap(monkeypatch):
    case = SparseAttention(q_len=6, kv_len=900, heads=8, topk=64, selection="recent")
    own, rows, selected = pk.Case.from_inputs(case.op, **case.inputs()), [], AttentionCall.selected
    monkeypatch.setattr(AttentionCall, "selected", lambda *args: rows.append(args[-1]) or selected(*args))
    assert pk.predictions(own, soc=A3)["time_us"][0] == time_us(case, soc=A3)
    assert own.bytes == case.bytes < dataclasses.replace(case, selection="random").bytes
    assert rows == list(range(6))


def test_predictions_are_a_results_table_that_compare_judges():
    results = pk.predictions(
        [Polar((2**24,), (2**24,)), Polar((64,), (64,))], [SIMT, SIMD], [A5, "950PR_9589"]
    )
    assert (len(results), set(results["origin"]), set(results["status"])) == (8, {"predicted"}, {"ok"})
    assert results["time_us"][1] == time_us(Polar((2**24,), (2**24,)), SIMD)
    fewer = pk.predictions(
        Indexer(batch=32, kv_len=65536, heads=32), ["vendor", pk.Variant("vendor", cores=8)], A5
    )
    assert list(pk.compare(fewer)["verdict"]) == ["same", "slower"]


def test_a_row_without_a_prediction_says_why():
    results = pk.predictions([Indexer(kv_len=9, heads=12), Polar((0,), (1,))], soc=A5)
    results = pd.concat([results, pk.predictions(pk.Pipeline(kv_len=9), SIMD)])
    assert list(results["status"]) == ["rejected", "skipped", "skipped"]
    assert all(results["reason"])
    assert list(results["reason_code"]) == ["invalid", "no_kernel", "unavailable"]
    assert pk.predictions(Polar(4, 4))["reason_code"].item() == ""
    assert pd.isna(results[["time_us", "block_dim"]]).all(axis=None)


@pytest.mark.parametrize("kind", [Indexer, SparseAttention])
@pytest.mark.parametrize("lengths", [{"q_len": 0, "kv_len": 9}, {"kv_len": 0}])
def test_a_batch_without_work_costs_its_launch(kind, lengths):
    found = pk.predict(kind(**lengths), soc=A3)
    assert found.time_us == pytest.approx(found.fixed_us, rel=0.02)


@pytest.mark.parametrize("function", [pk.predict, pk.predictions])
@pytest.mark.parametrize("bad", [{"timer": "wall"}, {"soc": "950"}, {"calibration": {}}])
def test_bad_arguments(function, bad):
    with pytest.raises(pk.ContractError) as caught:
        function(Indexer(kv_len=9), **bad)
    assert (caught.value.op, caught.value.argument) == (function.__name__, *bad)
