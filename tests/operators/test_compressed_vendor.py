"""The calls into cann_ops_transformer, on the stand-in board."""

import sys
from dataclasses import replace
from types import ModuleType
from unittest import mock

import pytest
import torch

import perfkit as pk
from perfkit.checkup import doctor
from perfkit.operators.compressed_attention.registration import EXAMPLES

PACKAGE = "cann_ops_transformer"
CASE = pk.CompressedAttention(q_len=2, kv_len=(301, 42), heads=4, topk=16)


def sweep(cases, variants, **options):
    effort = pk.Effort(max_rounds=1)
    return pk.sweep(cases, variants, "npu", "warm", effort=effort, isolate=False, progress=False, **options)


def test_the_selftests_cases_and_the_950s_masks_are_right(board):
    cases = [*EXAMPLES.checked, replace(CASE, causal=False), replace(CASE, window=None, ratio=1)]
    rows = board.run(lambda: pk.check(cases, "vendor", "npu", isolate=False, progress=False))
    assert rows["reason"].tolist() == [""] * len(cases)


@pytest.mark.parametrize("timer", ["kernel", "event", "graph"])
def test_the_metadata_is_not_timed_and_is_made_under_the_core_limit(board, timer):
    board.set(noise=0, kernel_us={"sparse_flash_mla": 100, "sparse_flash_mla_metadata": 261})
    rows = board.run(sweep, CASE, ["vendor", pk.Variant("vendor", cores=8)], timer=timer)
    assert rows["status"].tolist() == ["ok", "ok"]
    assert rows["time_us"].tolist() == pytest.approx([100, 200], abs=1)


def test_each_call_makes_its_metadata_unless_the_caller_passes_it(board):
    def calls():
        import cann_ops_transformer as package

        inputs = CASE.inputs("npu")
        with mock.patch.object(package, "sparse_flash_mla", wraps=package.sparse_flash_mla) as spy:
            CASE.check(inputs, pk.ops.sparse_flash_mla(**inputs))
        stale = spy.call_args.kwargs["metadata"]
        inputs["seqused_ori_kv"].data.sub_(4)
        inputs["seqused_cmp_kv"].data.sub_(1)
        result = pk.ops.sparse_flash_mla(**inputs)
        assert result[1].shape == (0,)
        CASE.check(inputs, result)
        with pytest.raises(pk.Mismatch):
            CASE.check(inputs, pk.ops.sparse_flash_mla(**inputs, metadata=stale))
        return sweep(
            pk.Case.from_inputs("sparse_flash_mla", **inputs, metadata=stale), "vendor", timer="event"
        )

    assert board.run(calls)["status"].tolist() == ["ok"]


@pytest.mark.parametrize(("module", "words"), [(None, "CANN 9.1"), ("empty", "has no sparse_flash_mla")])
def test_without_the_package_the_vendor_is_skipped(board, module, words):
    def without():
        with mock.patch.dict(sys.modules, {PACKAGE: module and ModuleType(PACKAGE)}):
            return sweep(CASE, "vendor", timer="event").iloc[0]

    row = board.run(without)
    assert row["status"] == "skipped"
    assert words in row["reason"]


def test_doctor_names_each_operators_library(board):
    checks = {check.subject: check[::2] for check in board.run(doctor.examine)}
    assert checks[PACKAGE] == ("ok", "is installed")
    assert checks["sparse_flash_mla"] == ("ok", f"from {PACKAGE}, runs on npu:0")
    assert checks["quant_lightning_indexer"] == ("ok", f"from {PACKAGE}, runs on npu:0")
    assert checks["npu_lightning_indexer"] == ("ok", "from torch_npu, runs on npu:0")
    assert checks["torch.polar"] == ("ok", "from torch, runs on npu:0")


@pytest.mark.parametrize(
    ("source", "torch_npu", "detail"),
    [
        (None, None, "not found"),
        ("", None, "is installed, and needs torch_npu"),
        (
            "raise OSError('no libopapi.so')",
            ModuleType("torch_npu"),
            "is installed, and does not load: no libopapi.so",
        ),
    ],
)
def test_doctor_says_why_the_package_is_missing(tmp_path, monkeypatch, source, torch_npu, detail):
    if source is not None:
        (tmp_path / f"{PACKAGE}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    check = doctor._transformer_ops(doctor.Check("ok" if torch_npu else "missing", "torch_npu", ""))
    assert (check.state, check.detail) == ("missing", detail)
    assert doctor._operator(CASE, PACKAGE, {PACKAGE: check}, []).detail == f"needs {PACKAGE}"


def test_a_users_kernel_prepares_once_for_a_case():
    prepared = []

    def prepare(abs, angle):
        prepared.append(abs.shape)
        return {"rows": len(abs)}

    def kernel(abs, angle, rows):
        return torch.polar(abs[:rows], angle)

    variant = pk.register(pk.Polar, "prepared", kernel, prepare=prepare)
    effort = pk.Effort(max_rounds=2)
    rows = pk.sweep(pk.Polar(8, 8), variant, "cpu", "warm", effort=effort, isolate=False, progress=False)
    assert (rows["status"].tolist(), prepared) == (["ok"], [(8,)])
    with pytest.raises(pk.ContractError, match="invalid prepare"):
        pk.register(pk.Polar, "prepared", kernel, prepare={})
    for returned, words in ((None, "a dict of keywords"), ({"abs": 1}, "not one of the inputs")):
        pk.register(pk.Polar, "prepared", kernel, prepare=lambda returned=returned, **_: returned)
        with pytest.raises(pk.ContractError, match=words):
            pk.ops.polar(torch.ones(8), torch.ones(8), variant="prepared")
