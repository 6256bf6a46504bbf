"""Every CPU variant against outputs of upstream's reference code, judged by that data's own rules."""

import pytest

import perfkit as pk
from tests.golden import as_tuple, judge_attention, judge_indexer, load, of_kind

INDEXER_VARIANTS = ["reference", "tiled", pk.Variant("tiled", cores=1, query_tile=2, key_tile=48)]
ATTENTION_VARIANTS = [
    "reference",
    "tiled",
    "dense",
    pk.Variant("tiled", cores=1, head_tile=3, key_tile=7, kv_splits=3),
]


@pytest.fixture
def goldens(shared):
    return load(shared)


def run(golden, **options):
    return as_tuple(getattr(pk.ops, golden["op"])(**golden["kwargs"], **options))


@pytest.mark.parametrize("variant", INDEXER_VARIANTS, ids=str)
def test_indexers(shared, variant, subtests):
    for golden in of_kind(shared, "topk"):
        with subtests.test(golden["name"]):
            judge_indexer(golden, run(golden, variant=variant))


@pytest.mark.parametrize("variant", ATTENTION_VARIANTS, ids=str)
def test_attention(shared, variant, subtests):
    for golden in of_kind(shared, "allclose"):
        with subtests.test(golden["name"]):
            judge_attention(golden, run(golden, variant=variant))


@pytest.mark.parametrize(("family", "soc"), [("A2/A3", "Ascend910B4"), ("950", "Ascend950PR_9589")])
def test_each_chip_accepts_exactly_its_cases(goldens, family, soc):
    def accepted(golden):
        try:
            run(golden, soc=soc)
        except pk.ContractError:
            return False
        return True

    assert [g["name"] for g in goldens if accepted(g)] == [g["name"] for g in goldens if family in g["socs"]]


def test_the_result_check_accepts_upstreams_outputs(goldens):
    for golden in goldens:
        case = pk.Case.from_inputs(golden["op"], **golden["kwargs"])
        outputs, upstream = run(golden), list(golden["expected"].values())
        result = [theirs.to(ours.dtype) for ours, theirs in zip(outputs, upstream, strict=False)]
        assert case.check(golden["kwargs"], [*result, *outputs[len(result) :]]) <= 2**-6


def test_golden_inputs_sweep_as_cases(goldens):
    cases = [pk.Case.from_inputs(f"npu_{golden['op']}", **golden["kwargs"]) for golden in goldens]
    results = pk.sweep(cases, device="cpu", cache="warm", effort=pk.Effort(max_rounds=1), progress=False)
    assert results["case"].nunique() == len(goldens)
    assert set(results["reason"]) == {""}
