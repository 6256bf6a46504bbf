"""Every CPU variant against outputs of upstream's reference code, judged by that data's own rules."""

import json

import numpy as np
import pytest
import torch

import perfkit as pk

INDEXER_VARIANTS = ["reference", "tiled", pk.Variant("tiled", cores=1, query_tile=2, key_tile=48)]
ATTENTION_VARIANTS = [
    "reference",
    "tiled",
    "dense",
    pk.Variant("tiled", cores=1, head_tile=3, key_tile=7, kv_splits=3),
]


@pytest.fixture(scope="module")
def goldens(shared):
    cases = json.loads((shared / "golden/manifest.json").read_text())["cases"]
    for case in cases:
        arrays = np.load(shared / "golden" / case["file"])
        for group in ("kwargs", "expected", "aux"):
            for name, value in case.get(group, {}).items():
                if isinstance(value, dict):
                    case[group][name] = torch.from_numpy(arrays[value["array"]]).view(
                        getattr(torch, value["dtype"])
                    )
    assert len(cases) >= 21
    return cases


def run(golden, **options):
    result = getattr(pk.ops, golden["op"].removeprefix("npu_"))(**golden["kwargs"], **options)
    return result if isinstance(result, tuple) else (result,)


def of_kind(goldens, kind, subtests):
    chosen = [golden for golden in goldens if golden["tolerance"]["kind"] == kind]
    assert len(chosen) >= 10
    return [(golden, subtests.test(golden["name"])) for golden in chosen]


@pytest.mark.parametrize("variant", INDEXER_VARIANTS, ids=str)
def test_indexers(goldens, variant, subtests):
    for golden, subtest in of_kind(goldens, "topk", subtests):
        with subtest:
            indices, *values = run(golden, variant=variant)
            expected, tolerance = golden["expected"], golden["tolerance"]
            assert (indices.shape, indices.dtype) == (expected["sparse_indices"].shape, torch.int32)
            rows = (t.flatten(0, -2) for t in (indices, expected["sparse_indices"], golden["aux"]["scores"]))
            for row, wanted, scores in zip(*rows, strict=True):
                count = int((wanted >= 0).sum())
                assert (row[count:] == -1).all()
                assert len(set(row[:count].tolist()) - {-1}) == count
                for position in set(row.tolist()) ^ set(wanted.tolist()):
                    band = tolerance["band"] * scores[scores.isfinite()].abs().max()
                    assert abs(scores[position] - scores[wanted[count - 1]]) <= band
            if "sparse_values" in expected:
                torch.testing.assert_close(values[0], expected["sparse_values"], **tolerance["sparse_values"])
            else:
                assert [tensor.shape for tensor in values] == [(0,)] * ("quant" not in golden["op"])


@pytest.mark.parametrize("variant", ATTENTION_VARIANTS, ids=str)
def test_attention(goldens, variant, subtests):
    for golden, subtest in of_kind(goldens, "allclose", subtests):
        with subtest:
            outputs = run(golden, variant=variant)
            assert len(outputs) == (1 if "quant" in golden["op"] else 3)
            assert outputs[0].dtype == golden["kwargs"]["query"].dtype
            for name, actual in zip(("attention_out", "softmax_max", "softmax_sum"), outputs, strict=False):
                if name in golden["expected"]:
                    torch.testing.assert_close(
                        actual.float(), golden["expected"][name].float(), **golden["tolerance"][name]
                    )
                else:
                    assert actual.shape == (0,)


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
    cases = [pk.Case.from_inputs(golden["op"], **golden["kwargs"]) for golden in goldens]
    results = pk.sweep(cases, device="cpu", cache="warm", effort=pk.Effort(max_rounds=1), progress=False)
    assert results["case"].nunique() == len(goldens)
    assert set(results["reason"]) == {""}
