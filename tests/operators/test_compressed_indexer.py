"""The indexer on compressed keys."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from tests.golden import judge_indexer, read
from tests.profiles.test_serving import profile, task

A2, A5 = "Ascend910B3", "Ascend950PR_9589"
TND = {"layout_query": "TND", "layout_kv": "TND"}
BSND = {"layout_query": "BSND", "layout_kv": "BSND"}
CASE = pk.Indexer(q_len=(5, 2), kv_len=(403, 130), ratio=4, topk=16, quant="int8", page_size=16)

QUICK = {"effort": pk.Effort(max_rounds=1), "isolate": False, "progress": False}


def run(case, inputs, **options):
    return getattr(pk.ops, case.op)(**inputs, **options)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture
def golden(shared):
    return next(golden for golden in read(shared / "golden-v4") if golden["name"] == "qli_paged_ratio4")


@pytest.mark.parametrize("variant", ["reference", "tiled"])
def test_the_golden_vector(golden, variant):
    case = pk.Case.from_inputs(golden["op"], **golden["kwargs"], metadata=torch.zeros(1024))
    lengths = 4 * golden["kwargs"]["seqused_k"] + golden["kwargs"]["cmp_residual_k"]
    assert (case.ratio, case.kv_len, case.topk) == (4, tuple(lengths.tolist()), 512)
    for soc in (A2, A5):
        judge_indexer(golden, run(case, case.inputs(), variant=variant, soc=soc))
    case.check(case.inputs(), golden["expected"]["sparse_indices"])


@pytest.mark.parametrize(
    ("name", "value", "blamed"),
    [
        ("quant_mode", 3, "quant_mode"),
        ("quant_mode", 1, "k"),
        ("topk", None, "topk"),
        ("return_value", 1, "return_value"),
        ("output_idx_offset", ints(1), "output_idx_offset"),
        ("cu_seqlens_q", ints(1, 2, 15), "cu_seqlens_q"),
        ("seqused_q", ints(1, 1, 1), "seqused_q"),
        ("mask_mode", None, "cmp_residual_k"),
    ],
)
def test_what_cann_ops_transformers_names_add_is_refused(golden, name, value, blamed):
    with pytest.raises(pk.ContractError) as raised:
        pk.Case.from_inputs(golden["op"], **golden["kwargs"] | {name: value})
    assert raised.value.argument == blamed


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 70)), min_size=1, max_size=3),
    st.sampled_from([2, 3, 4, 16]),
    st.booleans(),
    st.sampled_from([{}, TND, BSND]),
    st.sampled_from([None, "int8", "fp8", "hifloat8"]),
)
def test_a_query_sees_the_groups_that_are_complete_at_its_token(requests, ratio, causal, layout, quant):
    q_len, kv_len = zip(*requests, strict=True)
    case = pk.Indexer(
        q_len=q_len, kv_len=kv_len, ratio=ratio, causal=causal, heads=8, topk=40, quant=quant, **layout
    )
    visible = [
        max(0, tokens - later * causal) // ratio
        for queries, tokens in requests
        for later in reversed(range(queries))
    ]
    inputs = case.inputs()
    for values in case.hard_sets(inputs).values():
        case.check(values, run(case, values))
    for values in (inputs, case.hard_inputs(inputs)):
        result = run(case, values)
        case.check(values, result)
        counts = ((result if quant else result[0]) >= 0).sum(-1).flatten().tolist()
        assert [count for count in counts if count] == [count for count in visible if count]
    assert case.flops == 2 * 8 * 128 * sum(visible)
    shapes = [
        {name: getattr(value, "shape", value) for name, value in each.items()}
        for each in (inputs, case.outline())
    ]
    assert shapes[0] == shapes[1]
    described = pk.Case.from_inputs(case.op, **inputs)
    assert (described.ratio, described.flops, described.bytes) == (ratio, case.flops, case.bytes)


@pytest.mark.parametrize(
    ("fields", "changes", "soc", "blamed", "words"),
    [
        ({}, {"cmp_residual_k": None}, None, "cmp_residual_k", "modulo 4"),
        ({}, {"cmp_residual_k": ints(3, 4)}, None, "cmp_residual_k", "0 to 3, got 4 at entry 1"),
        ({"quant": None}, {"cmp_residual_k": ints(-1, 0)}, None, "cmp_residual_k", "0 to 3"),
        ({}, {"cmp_residual_k": ints(3)}, None, "cmp_residual_k", "shape (2,)"),
        ({}, {"cmp_residual_k": torch.tensor([3, 2])}, None, "cmp_residual_k", "int32"),
        ({}, {"cmp_ratio": 1}, None, "cmp_residual_k", "expected None"),
        ({}, {"sparse_mode": 0}, None, "cmp_residual_k", "expected None"),
        ({}, {"cmp_ratio": 4.0}, None, "cmp_ratio", "1 to 128"),
        ({}, {"cmp_ratio": 0}, None, "cmp_ratio", "1 to 128"),
        ({"ratio": 256}, {}, None, "cmp_ratio", "1 to 128"),
        ({"ratio": 3}, {}, A2, "cmp_ratio", "2, 4, 8"),
        ({"heads": 5}, {}, A2, "query", "head count 64"),
        ({"topk": 5000}, {}, A2, "sparse_count", "1 to 2048"),
        (TND, {}, A2, "layout_key", "PA_BSND"),
    ],
)
def test_a_broken_rule(fields, changes, soc, blamed, words):
    case = replace(CASE, **fields)
    with pytest.raises(pk.ContractError) as raised:
        run(case, case.inputs() | changes, soc=soc)
    assert raised.value.argument == blamed
    assert words in raised.value.reason
    if soc:
        case.check(case.inputs(), run(case, case.inputs(), soc=A5))


@pytest.mark.parametrize("soc", [A2, A5])
def test_the_work_is_that_of_the_compressed_length(soc):
    compressed = pk.Indexer(batch=8, kv_len=131075, ratio=4, topk=512, quant="int8")
    plain = replace(compressed, kv_len=32768, ratio=1)
    assert (compressed.flops, compressed.bytes) == (plain.flops, plain.bytes)
    prediction = pk.predict(compressed, soc=soc)
    assert prediction.time_us == pytest.approx(pk.predict(plain, soc=soc).time_us)
    assert "no timing of quant_lightning_indexer (compressed keys)" in prediction.caveat
    assert "compressor" in prediction.plan.notes[-1]
    # A tile is as long as its last query's keys.
    pairs = pk.plan(replace(compressed, batch=1, q_len=4096, kv_len=4096), soc=soc).cores["pairs"].sum()
    assert 1 <= pairs / sum(token // 4 for token in range(1, 4097)) < 1.01


def test_a_pipeline_refuses_a_ratio_in_the_indexer_alone():
    inputs = pk.Pipeline(kv_len=64, heads=8).inputs()
    inputs["indexer"] |= {"cmp_ratio": 4, "cmp_residual_k": ints(0)}
    with pytest.raises(pk.ContractError, match="cmp_ratio"):
        pk.Case.from_inputs("pipeline", **inputs)


def test_the_vendor_calls_cann_ops_transformer(board):
    cases = [CASE, replace(CASE, quant="fp8", **TND), replace(CASE, causal=False, **BSND)]
    lacking = [replace(CASE, quant=quant) for quant in (None, "hifloat8")]
    rows = board.run(lambda: pk.check(cases + lacking, "vendor", "npu", isolate=False, progress=False))
    assert rows["status"].tolist() == ["ok"] * 3 + ["skipped"] * 2, rows["reason"].tolist()
    assert all("use int8 or fp8" in reason for reason in rows["reason"][3:])

    def on_the_npu(case, **more):
        return run(case, case.inputs("npu") | more).cpu()

    CASE.check(CASE.inputs(), board.run(on_the_npu, CASE))
    plain = replace(CASE, ratio=1)
    plain.check(plain.inputs(), board.run(lambda: on_the_npu(plain, cmp_ratio=1)))


def with_a_ratio_of_1():
    inputs = replace(CASE, ratio=1, quant="fp8", heads=12).inputs()
    names = {"q": "query", "k": "key", "q_descale": "query_dequant_scale", "k_descale": "key_dequant_scale"}
    return pk.Case.from_inputs(
        CASE.op,
        **{theirs: inputs[ours] for theirs, ours in names.items()},
        **{"w": inputs["weights"].float(), "topk": 16, "quant_mode": 1, "mask_mode": 3},
        **{"layout_q": "TND", "cu_seqlens_q": ints(0, 5, 7), "layout_k": "PA_BBND"},
        **{"seqused_k": ints(403, 130), "block_table": inputs["block_table"]},
    )


def test_a_ratio_of_1_with_float32_weights_is_cann_ops_transformers(board):
    case = with_a_ratio_of_1()
    case.check(case.inputs(), run(case, case.inputs()))
    rows = board.run(lambda: pk.check(with_a_ratio_of_1(), "vendor", "npu", isolate=False, progress=False))
    assert (case.ratio, rows["reason"].tolist()) == (1, [""])


def test_the_vendors_time_leaves_out_the_metadata(board):
    board.set(
        kernel_us={"quant_lightning_indexer_v2": 30, "quant_lightning_indexer_v2_metadata": 108}, noise=0
    )
    variants = ["vendor", pk.Variant("vendor", cores=4)]
    rows = board.run(lambda: pk.sweep(CASE, variants, "npu", **QUICK))
    assert rows["status"].tolist() == ["ok", "ok"], rows["reason"].tolist()
    assert rows["time_us"][0] == pytest.approx(30)


def test_a_captured_launch_gives_a_case_with_the_ratio_that_the_user_gives(shared):
    captured = pk.read_profile(shared / "faults/profiles/v4-indexer-as-v32")
    (case,) = captured.cases(kv_len=4096, ratio=4)
    assert (case.ratio, case.q_len, case.page_size, case.topk) == (4, 4096, 32, 512)
    assert case.visible_pairs == sum((row + 1) // 4 for row in range(4096))
    with pytest.warns(UserWarning, match="assume"):
        assert [case.kv_len for case in captured.cases(ratio=4)] == [4096]
    with pytest.raises(pk.ContractError, match="1024 compressed keys, got 2048"):
        captured.cases(kv_len=8192, ratio=4)
    with pytest.raises(pk.ContractError, match="ratio"):
        captured.cases(ratio=0)


def launch(kind, shapes, dtypes):
    row = task(kind, "MIX_AIC", 0, 9, input_shapes=shapes, input_dtypes=dtypes, output_shapes="4,1,512")
    return profile(row)


# The documented order: five tensors, B + 1 prefix sums, key lengths, residuals, table and metadata.
V2_SHAPES = "4,64,128;64,16,1,128;4,64;4,64;64,16,1;3;2;2;2,20;1024"
INTEGERS = ";int32" * 5
INT8 = "int8;int8;float16;float16;float16" + INTEGERS
FP8 = "float8_e4m3fn;float8_e4m3fn;float32;float32;float32" + INTEGERS


@pytest.mark.parametrize("kind", ["QuantLightningIndexerV2", "VllmAscendQuantLightningIndexerV2"])
@pytest.mark.parametrize(("dtypes", "quant"), [(INT8, "int8"), (FP8, "fp8")])
def test_the_second_versions_type_is_known(kind, dtypes, quant):
    (case,) = launch(kind, V2_SHAPES, dtypes).cases(kv_len=1283, q_len=2, ratio=4)
    assert (case.batch, case.kv_len, case.ratio, case.quant) == (2, 1283, 4, quant)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        (V2_SHAPES.replace("64,16,1;", "64,16,1,2,2;"), "one scale for each"),
        ("4,64,128;600,1,128;4,64;4,64;600,1;3;3;2;1024", "number of requests"),
    ],
)
def test_a_row_that_does_not_show_its_case_gives_none(shapes, words):
    with pytest.warns(UserWarning, match=words):
        assert launch("QuantLightningIndexerV2", shapes, FP8).cases(kv_len=100, ratio=4) == []


def test_a_ratio_does_not_apply_to_an_indexer_without_metadata(shared):
    captured = pk.read_profile(shared / "profiles/dsa-910c-rows")
    with pytest.warns(UserWarning, match="assume"):
        assert captured.cases(ratio=4) == captured.cases() != []


def test_rows_from_before_the_field_existed_get_its_default(tmp_path):
    store, plain = tmp_path / "results.jsonl", pk.Indexer(kv_len=40, heads=8, topk=4)
    pk.sweep([plain, replace(plain, ratio=4)], "reference", "cpu", "warm", store=store, **QUICK)
    record = json.loads(store.read_text().splitlines()[0])
    (row,) = record["rows"]
    assert row["case"] == "Indexer(kv_len=40, heads=8, topk=4)"
    del row["ratio"], row["case_json"]
    older = record | {"version": 1, "call": "older", "keys": ["older"]}
    store.write_text(f"{json.dumps(older)}\n{store.read_text()}")
    assert pk.load(store)["ratio"].tolist() == [1, 1, 4]
