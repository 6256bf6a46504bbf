"""DeepSeek-V4's attention: its values, its case, and its contract."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit.core.registry import kernels_of
from perfkit.core.tensors import stored_bytes
from perfkit.operators.compressed_attention.reference import reference
from tests.checking.common import load
from tests.checking.compressed_kernels import compressed
from tests.golden import read

A2, A5 = "Ascend910B4", "Ascend950PR_9589"
OP = "sparse_flash_mla"
CSA = pk.CompressedAttention(q_len=2, kv_len=(301, 42), heads=4, topk=16, page_size=16)
HCA, SWA = replace(CSA, mode="hca", ratio=128), replace(CSA, mode="swa")
PACKED, PADDED = replace(CSA, layout_kv="TND"), replace(CSA, layout_query="BSND", layout_kv="BSND")
VARIANTS = [kernel.name for kernel in kernels_of(pk.CompressedAttention, "cpu") if kernel.built_in]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture
def goldens(shared):
    goldens = [golden for golden in read(shared / "golden-v4") if golden["op"] == OP]
    assert len(goldens) >= 5
    return goldens


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("soc", [A2, A5])
def test_golden_vectors(goldens, variant, soc):
    for golden in goldens:
        out, lse = pk.ops.sparse_flash_mla(**golden["kwargs"], variant=variant, soc=soc)
        assert (out.dtype, lse.shape) == (golden["kwargs"]["q"].dtype, (0,))
        tolerance = golden["tolerance"]["attention_out"]
        torch.testing.assert_close(out.float(), golden["expected"]["attention_out"], **tolerance)


def test_golden_inputs_make_cases_that_accept_upstreams_outputs(goldens):
    for golden in goldens:
        arguments, expected = golden["kwargs"], golden["expected"]["attention_out"]
        in_float32 = arguments | {
            name: arguments[name].float() for name in {"q", "ori_kv", "cmp_kv"} & {*arguments}
        }
        tolerance = golden["tolerance"]["attention_out_unrounded"]
        torch.testing.assert_close(reference(**in_float32)[0], expected, **tolerance)
        case = pk.Case.from_inputs(OP, **arguments)
        assert case.mode == golden["name"][:3]
        for placeholder in (torch.zeros(0), torch.zeros(()), torch.zeros(1)):
            assert case.check(arguments, (expected.to(arguments["q"].dtype), placeholder)) < 2**-7
        load(case).check(compressed)


@st.composite
def cases(draw):
    lengths = draw(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 40)), min_size=1, max_size=3))
    q_len, kv_len = zip(*lengths, strict=True)
    layout_query = draw(st.sampled_from(["TND", "BSND"]))
    return pk.CompressedAttention(
        q_len=q_len,
        kv_len=kv_len,
        heads=draw(st.sampled_from([1, 5])),
        mode=draw(st.sampled_from(["csa", "hca", "swa"])),
        ratio=draw(st.integers(1, 9)),
        topk=draw(st.integers(1, 9)),
        selection=draw(st.sampled_from(["random", "recent", "shared"])),
        window=draw(st.sampled_from([None, 1, 7])),
        causal=draw(st.booleans()),
        return_lse=True,
        dtype=draw(st.sampled_from(["bfloat16", "float16"])),
        layout_query=layout_query,
        layout_kv=draw(st.sampled_from([layout_query, "PA_BBND"])),
        page_size=draw(st.sampled_from([1, 3, 16])),
    )


@settings(max_examples=40)
@given(cases(), st.integers(-1, 9), st.integers(-1, 3))
def test_any_layout_mask_and_window_agrees_with_another_implementation(case, left, right):
    inputs = case.inputs()
    counted = pk.Case.from_inputs(OP, **inputs)
    assert counted.flops == case.flops
    assert counted.bytes == case.bytes or (case.mode == "csa" and counted.bytes < case.bytes)
    load(case).check(compressed)
    inputs |= {"ori_mask_mode": 4, "ori_win_left": left, "ori_win_right": right}
    results = pk.ops.sparse_flash_mla(**inputs, variant="reference")
    for actual, expected in zip(results, compressed(**inputs), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0.01, atol=1e-4)
    case.check(
        inputs, pk.ops.sparse_flash_mla(**inputs, variant=pk.Variant("tiled", key_tile=5, kv_splits=2))
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_row_that_lists_no_key_and_has_no_window_gives_zeros(variant):
    inputs = pk.CompressedAttention(q_len=12, kv_len=8, heads=4, return_lse=True).inputs()
    inputs["cmp_sparse_indices"].fill_(-1)
    inputs |= {"cmp_mask_mode": 0, "cmp_residual_kv": None}
    out, lse = pk.ops.sparse_flash_mla(**inputs, variant=variant)
    assert not out[:4].any() and not lse[0, :4].any() and lse[0, 4:].all()


def test_plain_lengths_replace_packed_ones():
    inputs = PACKED.inputs() | {"return_softmax_lse": True, "seqused_q": ints(1, 2)}
    inputs |= {"seqused_ori_kv": ints(200, 41), "seqused_cmp_kv": ints(50, 10), "cmp_residual_kv": ints(0, 1)}
    out, lse = pk.ops.sparse_flash_mla(**inputs, variant="reference")
    torch.testing.assert_close((out, lse), compressed(**inputs))
    PACKED.check(inputs, pk.ops.sparse_flash_mla(**inputs, variant="tiled"))
    assert not out[1].any() and not lse[0, 1].any()
    assert pk.Case.from_inputs(OP, **inputs).kv_len == (200, 41)


def test_only_the_windows_pages_matter():
    inputs = CSA.inputs()
    table = inputs["ori_block_table"].clone()
    table[0, : (301 - 129) // 16] = -7
    changed = inputs | {"ori_block_table": table}
    assert torch.equal(pk.ops.sparse_flash_mla(**changed)[0], pk.ops.sparse_flash_mla(**inputs)[0])
    load(pk.Case.from_inputs(OP, **changed)).check(compressed)
    assert stored_bytes(pk.CompressedAttention(kv_len=2**20, mode="swa").inputs()) < 2**19
    with pytest.raises(pk.ContractError, match=r"invalid kv_len .* int32"):
        pk.CompressedAttention(kv_len=2**31, mode="swa").inputs()


def test_the_defaults_follow_the_mode():
    cases = pk.grid(pk.CompressedAttention, kv_len=8192, mode=["csa", "hca", "swa"])
    assert [(case.ratio, case.topk) for case in cases] == [(4, 512), (128, 0), (1, 0)]
    assert cases[2] == pk.CompressedAttention(kv_len=8192, mode="swa", ratio=4, topk=512)
    assert [case.flops for case in cases] == [2 * 64 * 1024 * keys for keys in (640, 192, 128)]
    assert [case.bytes for case in cases] == [1024 * (128 + keys) for keys in (640 + 2, 192, 128)]


def test_the_defaults_follow_a_change_of_mode():
    from perfkit.show.explorer.form import case_form, read_case

    cases = pk.grid(pk.CompressedAttention, kv_len=8192, mode=["csa", "hca", "swa"])
    for case in cases:
        assert [replace(case, mode=other.mode) for other in cases] == cases
        form = case_form(pk.CompressedAttention, case)
        for other in cases:
            form.controls["mode"].value = other.mode
            assert read_case(pk.CompressedAttention, form) == other
    assert replace(cases[0], mode="hca", ratio=4).ratio == 4
    assert replace(cases[0], ratio=2, topk=1024).fields().items() >= {"ratio": 2, "topk": 1024}.items()
    assert type(cases[0].columns()["ratio"]) is int


def test_a_repeated_sweep_reuses_its_stored_rows(tmp_path):
    # A new object, since its counts must not have been read before the first sweep.
    case, store = replace(CSA), tmp_path / "results.jsonl"
    options = {"effort": pk.Effort(max_rounds=1), "isolate": False, "progress": False, "store": store}
    for _ in range(2):
        pk.sweep(case, "reference", "cpu", "warm", **options)
    assert len(pk.load(store)) == 1


def test_a_workload_file_keeps_the_fields(tmp_path):
    cases = [CSA, HCA, SWA, replace(PADDED, window=None), replace(CSA, causal=False, return_lse=True)]
    pk.write_cases(cases, tmp_path / "cases.csv")
    assert pk.read_cases(tmp_path / "cases.csv") == cases


@pytest.mark.parametrize(
    "field", [{"mode": "dsa"}, {"ratio": 0}, {"topk": 0}, {"topk": 1.5}, {"window": 0}, {"return_lse": 1}]
)
def test_a_bad_field_is_named(field):
    with pytest.raises(pk.ContractError) as caught:
        pk.CompressedAttention(kv_len=8, **field)
    assert {caught.value.argument: caught.value.value} == field


def with_entry(index, value):
    def change(tensor):
        tensor[index] = value
        return tensor

    return change


def call(case, name, change, **options):
    inputs = case.inputs()
    return pk.ops.sparse_flash_mla(
        **inputs | {name: change(inputs[name]) if callable(change) else change}, **options
    )


@pytest.mark.parametrize(
    ("case", "name", "change", "words"),
    [
        (CSA, "layout_kv", "PA_BSND", "'PA_BBND'"),
        (CSA, "layout_kv", "BSND", "the query's layout"),
        (CSA, "q", torch.Tensor.float, "dtype"),
        (CSA, "q", lambda q: q[..., :448], "head size 512"),
        (CSA, "q", lambda q: q.repeat(1, 33, 1), "head count 1 to 128"),
        (CSA, "ori_kv", None, "expected a tensor"),
        (CSA, "ori_kv", lambda kv: kv.to(torch.int8), "8-bit cache"),
        (CSA, "cmp_kv", torch.Tensor.half, "dtype torch.bfloat16"),
        (CSA, "cmp_kv", lambda kv: kv.transpose(1, 2), "head count 1"),
        (CSA, "cmp_kv", lambda kv: kv.repeat(1, 2, 1, 1)[:, ::2], "contiguous pages"),
        (PACKED, "ori_kv", lambda kv: kv.repeat(2, 1, 1)[::2], "a contiguous tensor"),
        (CSA, "ori_sparse_indices", ints(1), "supports no list"),
        (CSA, "cmp_topk_length", ints(1), "supports no list"),
        (SWA, "cmp_sparse_indices", ints(1), "without cmp_kv"),
        (CSA, "cmp_sparse_indices", torch.Tensor.long, "int32"),
        (CSA, "cmp_sparse_indices", lambda rows: rows[1:], "shape (4, 1, 16)"),
        (CSA, "cmp_sparse_indices", with_entry((2, 0, 1), -2), "got -2 in query row 2"),
        (CSA, "sinks", None, "one logit for each head"),
        (CSA, "sinks", torch.zeros(5), "shape (4,)"),
        (CSA, "metadata", ints(1), "shape (1024,)"),
        (CSA, "softmax_scale", float("nan"), "finite"),
        (CSA, "ori_win_left", -2, "-1 for no limit"),
        (CSA, "ori_win_right", 0.0, "-1 for no limit"),
        (CSA, "cmp_ratio", 129, "1 to 128"),
        (CSA, "topk_value_mode", 0, "expected 1"),
        (CSA, "cmp_residual_kv", None, "cmp_ratio=4"),
        (replace(CSA, ratio=1), "cmp_residual_kv", ints(0, 0), "expected None"),
        (CSA, "cmp_residual_kv", ints(1, 0), "42 % 4 = 2 for request 1"),
        (CSA, "seqused_cmp_kv", ints(75, 42), "42 // 4 = 10 for request 1"),
        (PACKED, "cu_seqlens_cmp_kv", ints(0, 74, 85), "301 // 4 = 75"),
        (CSA, "cu_seqlens_q", None, "layout_q='TND'"),
        (CSA, "cu_seqlens_q", ints(2, 4), "add the leading zero"),
        (replace(SWA, layout_kv="TND"), "cu_seqlens_q", ints(2, 4), "leading zero"),
        (CSA, "cu_seqlens_q", ints(1, 2, 4), "start with a leading zero"),
        (CSA, "cu_seqlens_q", ints(0, 3, 2), "never fall"),
        (CSA, "cu_seqlens_q", ints(0, 2, 5), "the 4 tokens that q holds"),
        (CSA, "cu_seqlens_ori_kv", ints(0, 301, 343), "expected None"),
        (CSA, "seqused_q", ints(3, 1), "0 to the 2 tokens"),
        (PADDED, "seqused_q", ints(3, 1), "the 2 tokens that q holds"),
        (CSA, "seqused_ori_kv", None, "layout_kv='PA_BBND'"),
        (CSA, "seqused_ori_kv", ints(301), "expected 2 on axis 0"),
        (CSA, "seqused_ori_kv", ints(305, 42), "at most the 304 tokens"),
        (CSA, "seqused_ori_kv", [301, 42], "torch.Tensor"),
        (CSA, "cmp_block_table", None, "layout_kv='PA_BBND'"),
        (PADDED, "ori_block_table", ints([0], [1]), "expected None"),
        (CSA, "ori_block_table", with_entry((0, 10), 99), "at [0, 10], which is in use"),
        (CSA, "cmp_block_table", with_entry((1, 0), -1), "at [1, 0], which is in use"),
    ],
)
def test_a_broken_rule_names_its_argument(case, name, change, words):
    with pytest.raises(pk.ContractError) as caught:
        call(case, name, change)
    assert (caught.value.op, caught.value.argument) == (OP, name)
    assert words in caught.value.reason


@pytest.mark.parametrize(
    ("case", "changes", "accepting", "argument"),
    [
        (replace(CSA, heads=5, ratio=2), {"seqused_cmp_kv": None}, {A2, A5}, None),
        (SWA, {"cmp_mask_mode": 0}, {A2, A5}, None),
        (SWA, {"cmp_ratio": 4}, {A2}, "cmp_ratio"),
        (replace(CSA, ratio=8), {}, {A5}, "cmp_ratio"),
        (replace(HCA, ratio=4), {}, {A5}, "cmp_ratio"),
        (replace(CSA, topk=8193), {}, {A5}, "cmp_sparse_indices"),
        (replace(CSA, page_size=24), {}, {A5}, "ori_kv"),
        (replace(CSA, window=129), {}, {A5}, "ori_win_left"),
        (CSA, {"ori_win_right": -1}, {A5}, "ori_win_right"),
        (CSA, {"ori_mask_mode": 3}, {A5}, "ori_mask_mode"),
        (CSA, {"cmp_mask_mode": 0, "cmp_residual_kv": None}, {A5}, "cmp_mask_mode"),
    ],
)
def test_each_family_has_its_rules(case, changes, accepting, argument):
    for soc in accepting:
        pk.ops.sparse_flash_mla(**case.inputs() | changes, soc=soc)
    for soc in {A2, A5} - accepting:
        with pytest.raises(pk.ContractError, match=f"invalid {argument} "):
            pk.ops.sparse_flash_mla(**case.inputs() | changes, soc=soc)


def test_the_compressed_lengths_of_a_paged_cache_follow_from_the_original_ones():
    assert torch.equal(call(CSA, "seqused_cmp_kv", None)[0], pk.ops.sparse_flash_mla(**CSA.inputs())[0])
    inputs = CSA.inputs() | {"seqused_cmp_kv": None}
    with pytest.raises(pk.ContractError, match=r"cmp_block_table .* room for 75 keys"):
        pk.ops.sparse_flash_mla(**inputs | {"cmp_block_table": inputs["cmp_block_table"][:, :4]})
