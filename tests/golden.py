"""Outputs of upstream's reference code, and that data's own rules for judging a result."""

import json
from functools import cache

import numpy as np
import torch


def load(shared):
    cases = read(shared / "golden")
    assert len(cases) >= 21
    return cases


@cache
def read(folder):
    cases = json.loads((folder / "manifest.json").read_text())["cases"]
    for case in cases:
        arrays = np.load(folder / case["file"])
        case["op"] = case["op"].removeprefix("npu_")
        for group in ("kwargs", "expected", "aux"):
            for name, value in case.get(group, {}).items():
                if isinstance(value, dict):
                    case[group][name] = torch.from_numpy(arrays[value["array"]]).view(
                        getattr(torch, value["dtype"])
                    )
    return cases


def of_kind(shared, kind):
    chosen = [golden for golden in load(shared) if golden["tolerance"]["kind"] == kind]
    assert len(chosen) >= 10
    return chosen


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def judge_indexer(golden, result):
    indices, *values = as_tuple(result)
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


def judge_attention(golden, result):
    outputs = as_tuple(result)
    assert len(outputs) == (1 if "quant" in golden["op"] else 3)
    assert outputs[0].dtype == golden["kwargs"]["query"].dtype
    for name, actual in zip(("attention_out", "softmax_max", "softmax_sum"), outputs, strict=False):
        if name in golden["expected"]:
            torch.testing.assert_close(
                actual.float(), golden["expected"][name].float(), **golden["tolerance"][name]
            )
        else:
            assert actual.shape == (0,)
