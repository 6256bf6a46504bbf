"""Compressed attention's plans, predictions and launches in a profile."""

import json
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perfkit as pk
from benchmarks.fit_published import TIMINGS
from perfkit.ascend.published import fit_published, read_published
from perfkit.core.text import case_from_text
from tests.profiles.test_serving import profile, task

A2, A5 = "Ascend910B3", "Ascend950PR_9589"
MODES = ("csa", "hca", "swa")
RATIOS = {"csa": 4, "hca": 128}


@settings(max_examples=60)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 3000)), min_size=1, max_size=4),
    mode=st.sampled_from(MODES),
    heads=st.sampled_from([4, 64, 128]),
    soc=st.sampled_from([A2, A5]),
    cores=st.integers(2, 20),
)
def test_a_plan_has_all_of_the_cases_work(lengths, mode, heads, soc, cores):
    q_len, kv_len = zip(*lengths, strict=True)
    case = pk.CompressedAttention(q_len=q_len, kv_len=kv_len, mode=mode, heads=heads, topk=64)
    by_token = pk.plan(case, pk.Variant("vendor", cores=cores, query_tile=1), soc)
    assert by_token.cores["scores"].sum() * 2048 == case.flops
    assert not by_token.cores["units"][cores:].any()
    prediction = pk.predict(case, pk.Variant("vendor", cores=cores), soc)
    assert prediction.plan.cores["scores"].sum() * 2048 >= case.flops
    assert 0 < prediction.lo_us < prediction.time_us < prediction.hi_us


def test_the_tiles_are_upstreams():
    case = pk.CompressedAttention(q_len=1280, kv_len=32768, heads=16)
    units = [set(pk.plan(replace(case, mode=mode), soc=A2).cores["units"]) for mode in ("csa", "swa")]
    assert units == [{1280 // 20}, {1280 // 20 // 16}]
    one_token = pk.CompressedAttention(kv_len=32768, heads=128)
    assert [pk.plan(one_token, soc=soc).cores["units"].sum() for soc in (A2, A5)] == [1, 2]
    for variant, argument in (({"cores": 1}, "cores"), ({"query_tile": 2}, "query_tile")):
        with pytest.raises(pk.ContractError, match=argument):
            pk.plan(one_token, pk.Variant("vendor", **variant), A5)


@pytest.mark.parametrize("mode", MODES)
def test_a_prediction_says_what_supports_it(mode):
    case = pk.CompressedAttention(q_len=1024, kv_len=1024, mode=mode, layout_kv="TND")
    timed, untimed = (pk.predict(case, soc=soc) for soc in (A2, A5))
    assert timed.calibrated and not untimed.calibrated
    assert "no timing of sparse_flash_mla on 950" in untimed.caveat
    assert untimed.hi_us > 1.4 * untimed.time_us
    assert all(words in repr(untimed) for words in ("Read from upstream", "Assumed", "compressor"))
    assert pk.predict(case, pk.Variant("vendor", cores=10), A2).time_us > 1.5 * timed.time_us


def test_a_case_is_uncalibrated_far_from_the_timings_and_near_one_that_is_missed():
    long = pk.predict(pk.CompressedAttention(kv_len=2**20, mode="hca"), soc=A2)
    assert not long.calibrated and "compressed keys is 8192" in long.caveat
    missed = pk.CompressedAttention(q_len=4096, kv_len=4096, heads=8, mode="hca")
    prediction = pk.predict(missed, soc="Ascend910_9362")
    assert not prediction.calibrated and "SparseAttnSharedkv" in repr(prediction)


def test_no_calibrated_prediction_is_far_from_a_published_timing():
    rows = pd.read_csv(TIMINGS).query("case.str.startswith('CompressedAttention')")
    for row in rows.itertuples():
        prediction = pk.predict(case_from_text(row.case, "test"), soc=row.soc)
        assert prediction.calibrated == (row.time_us < 1.4 * prediction.time_us), row.case


def test_its_timings_change_no_other_kernels_prediction():
    published = read_published(TIMINGS)
    rows = published[published["publisher"].isin(["tilelang", "flaggems"])]
    both, alone = fit_published(rows), fit_published(rows[rows["op"] != "sparse_flash_mla"])
    assert both.evidence["A2/A3"].pop("sparse_flash_mla").shape_factor > both.shape_factor
    assert replace(both, source=alone.source) == alone


def test_all_its_timings_are_listed(shared):
    more, own = pd.read_csv(shared / "measurements/more.csv"), pd.read_csv(TIMINGS)
    more = more[more["case"].str.match("SparseFlashMla|SparseAttnSharedkv")]
    own = own[own["case"].str.startswith("CompressedAttention") & own["left_out"].isna()]
    assert len(more[["soc", "timer", "time_us", "code"]].merge(own)) == len(more) == 15


def test_a_board_calibrates_only_the_modes_that_it_timed(tmp_path):
    cases = pk.grid(pk.CompressedAttention, batch=[8, 32, 64, 128], kv_len=8192)
    rows = pk.predictions(cases, ["vendor", pk.Variant("vendor", cores=16)], A5)
    rows = rows.assign(origin="measured", device="npu:0", time_us=1.5 * rows["time_us"])
    pk.calibrate(rows).save(path := tmp_path / "board.json")
    own = pk.predict(cases[1], calibration=path)
    assert own.calibrated and own.time_us == pytest.approx(1.5 * pk.predict(cases[1]).time_us, rel=0.05)
    assert "mode='csa' is False" in pk.predict(replace(cases[1], mode="swa"), calibration=path).caveat

    saved = json.loads(path.read_text())
    del saved["evidence"]["950"]["sparse_flash_mla"]["shape_factor"]
    path.write_text(json.dumps(saved))
    assert pk.predict(cases[1], calibration=path).hi_us == own.hi_us


# These are not real rows. A launch has a valid call's tensors in the order of the documented signature.
ORDER = (
    "q ori_kv cmp_kv ori_sparse_indices cmp_sparse_indices ori_block_table cmp_block_table cu_seqlens_q "
    "cu_seqlens_ori_kv cu_seqlens_cmp_kv seqused_q seqused_ori_kv seqused_cmp_kv cmp_residual_kv sinks"
)


def launch(case, kind="SparseFlashMla", has_slots=True, us=50, **changes):
    arguments = case.outline() | changes
    tensors = [arguments.get(name) for name in ORDER.split()]
    inputs = [
        ("", "") if tensor is None else (",".join(map(str, tensor.shape)), str(tensor.dtype)[len("torch.") :])
        for tensor in tensors
        if has_slots or tensor is not None
    ]
    shapes, dtypes = zip(*inputs, ("1024", "int32"), strict=True)
    outputs = f"{shapes[0]};{f'1,{case.query_tokens},{case.heads}' if case.return_lse else 1}"
    cells = {"input_shapes": ";".join(shapes), "input_dtypes": ";".join(dtypes), "output_shapes": outputs}
    return task(kind, "MIX_AIC", 0, us, **cells)


LAYERS = [pk.CompressedAttention(batch=3, q_len=2, kv_len=5001, heads=16, mode=mode) for mode in MODES]


@pytest.mark.parametrize("kind", ["SparseFlashMla", "SparseAttnSharedkv", "VllmAscendSparseAttnSharedKV"])
@pytest.mark.parametrize("has_slots", [True, False])
@pytest.mark.parametrize(
    "fields",
    [
        {"page_size": 32, "return_lse": True},
        {"layout_kv": "TND", "dtype": "float16"},
        {"layout_query": "BSND", "layout_kv": "BSND"},
        {"layout_query": "BSND"},
    ],
)
def test_a_capture_gives_a_case_for_each_mode(kind, has_slots, fields):
    layers = [replace(case, **fields) for case in LAYERS]
    captured = profile(*(launch(case, kind, has_slots) for case in layers))
    cases = captured.cases(kv_len=5001, q_len=2, ratio=RATIOS)
    assert [replace(case, name=LAYERS[0].name) for case in cases] == layers


def test_a_ratio_is_never_guessed():
    captured = profile(*map(launch, LAYERS))
    for ratio, modes in ((None, ["swa"]), (4, ["csa", "swa"]), ({"hca": 128}, ["hca", "swa"])):
        with pytest.warns(UserWarning, match="pass ratio="):
            assert [case.mode for case in captured.cases(kv_len=5001, q_len=2, ratio=ratio)] == modes
    with pytest.raises(pk.ContractError, match="1280 compressed keys, got 2500"):
        captured.cases(kv_len=5001, q_len=2, ratio=RATIOS | {"csa": 2})
    with pytest.raises(pk.ContractError, match="ratio"):
        captured.cases(ratio={"hca": 0})
    assert pk.calibrate(captured, A2, kv_len=5001, q_len=2, ratio=RATIOS).source.startswith("3 timings")


def test_launches_that_are_out_of_scope_are_named_and_give_no_case():
    csa, hca, swa = LAYERS
    indices = csa.outline()["cmp_sparse_indices"]
    for row, reason in (
        (launch(swa, "KvQuantSparseAttnSharedkv"), "8-bit cache"),
        (launch(swa, "Compressor"), "compressor"),
        (launch(swa, has_slots=False, ori_sparse_indices=indices), "replaces its window"),
        (launch(hca, ori_sparse_indices=indices), "replaces its window"),
    ):
        with pytest.warns(UserWarning, match=reason):
            assert profile(row).cases(ratio=RATIOS) == []
    assert profile(launch(swa, "SparseFlashMlaMetadata")).cases() == []


def test_headroom_counts_its_work_and_needs_no_torch_to_know_its_names():
    for case, ratio in zip(LAYERS, (4, RATIOS, None), strict=True):
        headroom = profile(launch(case)).headroom(A2, kv_len=5001, q_len=2, ratio=ratio)
        assert headroom["flops"].tolist() == [case.flops]
    with pytest.raises(pk.ContractError, match="ratio"):
        profile(launch(LAYERS[0])).headroom(A2, ratio=0)
    code = (
        "import sys; from perfkit.profiles.headroom import may_be_built_in as known\n"
        "assert known('SparseAttnSharedKV') and not known('MatMulV2') and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
