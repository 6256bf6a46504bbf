"""The vendor's model does not apply to a user's operator or function, and says so."""

import pandas as pd
import pytest
import torch

import perfkit as pk
from perfkit.ascend.tools.compile_check import may_use_triton
from perfkit.core.registry import kernels_of

MESSAGE = "NormRope has no vendor plan: perfkit models only .*pk.Pipeline, pk.Polar, pk.SparseAttention"
BUILT_IN_CASES = pk.grid(pk.Indexer, batch=[1, 4, 16], kv_len=8192)


@pytest.fixture
def case():
    @pk.operator(reference=lambda x: x + 1)
    def NormRope(tokens: int):
        pytest.fail("the inputs were made")

    return NormRope(64)


def as_measured(table):
    return table.assign(status="ok", origin="measured", device="npu:0", timer="kernel", time_us=50.0)


@pytest.mark.parametrize("function", [pk.plan, pk.predict])
@pytest.mark.parametrize("variant", ["vendor", "reference", torch.neg])
def test_there_is_no_plan_or_prediction(case, function, variant):
    with pytest.raises(pk.ContractError, match=MESSAGE) as caught:
        function(case, variant)
    assert caught.value.op == function.__name__


def test_predictions_skip_its_row(case):
    rows = pk.predictions([case, BUILT_IN_CASES[0]])
    assert list(rows["status"]) == ["skipped", "ok"]
    assert list(rows["reason"].str.contains(MESSAGE)) == [True, False]


def test_calibrate_ignores_its_rows(case):
    modelled, users = as_measured(pk.predictions(BUILT_IN_CASES)), as_measured(pk.predictions(case))
    mixed = pd.concat([users, modelled, users.assign(variant="vendor(env=<0badf00d>)", device="cpu")])
    assert pk.calibrate(mixed) == pk.calibrate(modelled)
    with pytest.raises(pk.ContractError, match=MESSAGE):
        pk.calibrate(users)


def test_a_built_in_name_does_not_make_the_compile_check_take_perfkits_kernel():
    @pk.operator(reference=lambda x: x + 1)
    def NormRope(tokens: int):
        return {"x": torch.ones(tokens)}

    def simd(**inputs): ...

    case = NormRope(64)
    pk.register(type(case), "tiled", simd, devices=["cuda", "npu"])
    for job in [(case, "tiled"), (case, "reference"), (case, simd), (pk.Polar(8, 8), simd)]:
        with pytest.raises(pk.ContractError, match=r"launches no Triton|no built-in variant has") as caught:
            pk.compile_check(*job)
        assert caught.value.argument == "variant"
    case_types = (pk.Polar, pk.Indexer, pk.SparseAttention, pk.Pipeline)
    names = [
        [kernel.name for kernel in kernels_of(case_type) if may_use_triton(kernel)]
        for case_type in case_types
    ]
    assert names == [["simd", "simt"], ["tiled"], ["tiled"], ["tiled"]]


def test_a_function_called_vendor_is_not_the_vendors_kernel():
    def vendor(abs, angle): ...

    with pytest.raises(pk.ContractError, match="expected 'vendor'"):
        pk.predict(pk.Polar(8, 8), vendor)
