"""Notebook 07's tables, and its answer whatever the result. The times are made up."""

import re

import numpy as np
import pandas as pd
import pytest

import perfkit as pk
from perfkit import findings
from perfkit.core.results import results_table

SOC = "Ascend950DT_9582"
MODELS = {"Old": {"heads": 64, "dense": 10}, "New": {"heads": 64, "topk": 512, "csa": 4, "hca": 5, "swa": 1}}
LAYERS = pk.attention_layers(MODELS, [2**13, 2**16, 2**20], batch=2)


def costs(origin, old_us=(400, 400, 400), new_us=(100, 100, 100), error=0.01, waits=0, edits=None, **source):
    """`edits` has other columns for the row of a layer's name and context. None leaves the row out."""
    rows = []
    for layer in LAYERS.to_dict("records"):
        time_us = (old_us if layer["model"] == "Old" else new_us)[
            [2**13, 2**16, 2**20].index(layer["kv_len"])
        ]
        row = {"case": repr(layer["case"]), "variant": "any", "status": "ok", "reason": "", "origin": origin}
        row |= {
            "device": "cpu",
            "chip": SOC if origin == "predicted" else "Chip",
            "calibrated": True,
            **source,
        }
        row |= {"time_us": time_us, "time_lo_us": time_us * (1 - error), "time_hi_us": time_us * (1 + error)}
        row |= {"samples_us": [time_us] * 9, "waits_us": [waits * time_us] * 9}
        row["draws_us"] = time_us * np.linspace(1 - error, 1 + error, 101)
        if (edit := (edits or {}).get((layer["name"], layer["kv_len"]), {})) is not None:
            rows.append(row | edit)
    return pk.attention_costs(LAYERS, results_table(rows))


def answer(predicted=None, measured=None):
    tables = costs("predicted", **predicted or {}), costs("measured", **measured or {})
    sentences = re.split(r"(?<=\.)\s+", findings.attention_answer(*tables, SOC))
    assert len(sentences) == 5
    assert "nan" not in " ".join(sentences)
    return sentences


def untimed(status):
    return {"status": status, "reason": "why", "time_us": None, "time_lo_us": None, "time_hi_us": None}


def test_work_and_cache_of_each_mode():
    models = MODELS | {"Sparse": {"heads": 128, "topk": 2048, "index_heads": 32, "sparse": 1}}
    counts = pk.attention_costs(pk.attention_layers(models, 2**16, batch=2)).set_index("name")
    window = 128 * 1024
    assert (counts["cache_bytes"] / 2).to_dict() == {
        "Old: dense": 2**16 * 1152,
        "New: CSA": (csa := window + 2**14 * (1024 + 130)),
        "New: HCA": (hca := window + 512 * 1024),
        "New: SWA": window,
        "Sparse: sparse": 2**16 * (1152 + 256),
        "Old": 10 * 2**16 * 1152,
        "New": 4 * csa + 5 * hca + window,
        "Sparse": 2**16 * (1152 + 256),
    }
    assert counts["flops"]["Sparse"] == 2 * (32 * 256 * 2**16 + 16 * 2176 * 2048)
    assert counts["time_us"].isna().all()


def test_a_models_prediction_is_the_sum_over_its_layers():
    layers = pk.attention_layers({"New": MODELS["New"]}, 8192)
    total = pk.attention_costs(layers, pk.predictions(layers["case"], soc=SOC)).iloc[-1]
    times_us = [pk.predict(case, soc=SOC).time_us for case in layers["case"]]
    assert total["time_us"] == pytest.approx(np.dot(times_us, [4, 5, 1]))
    assert (total["origin"], total["chip"], total["layers"]) == ("predicted", SOC, 10)


def test_a_plain_answer():
    predicted, layer, cache, measured, limits = answer()
    ranking = (
        "at TP8 and batch 2: New is fastest at context 8K to 1M; at 1M, a decode step's attention over all "
        "layers takes 1 ms for New and 4 ms for Old."
    )
    assert predicted == f"As predicted for {SOC} {ranking}"
    assert measured == f"Measured here on cpu (Chip), which is no evidence about an NPU, {ranking}"
    assert layer.endswith("100 µs for SWA and 400 µs for dense.")
    assert cache.startswith(
        "At 1M, a rank's cache takes 2.5 GB for New and 24 GB for Old; Old needs the most"
    )
    assert all(words in limits for words in ("not compute the same thing", "compressor", "8-bit cache"))


@pytest.mark.parametrize(
    ("new_us", "words"),
    [
        ((900, 900, 900), ": Old is fastest at context 8K to 1M; at 1M, "),
        ((900, 100, 100), ": Old is fastest at context 8K, and New is fastest at context 64K to 1M;"),
        ((100, 900, 100), ": New is fastest at context 8K and 1M, and Old is fastest at context 64K;"),
        (
            (399, 100, 100),
            ": New is fastest at context 8K to 1M, but the lead is not clear at 8K;",
        ),
    ],
)
def test_reversed_mixed_and_close_results_stay_on_their_own_side(new_us, words):
    for side, changed, unchanged in (("predicted", 0, 3), ("measured", 3, 0)):
        sentences = answer(**{side: {"new_us": new_us}})
        assert words in sentences[changed]
        assert ": New is fastest at context 8K to 1M;" in sentences[unchanged]


def test_an_error_that_two_predictions_share_cancels_and_one_of_two_measurements_does_not():
    close = {"new_us": (300, 300, 300), "error": 0.3}
    sentences = answer(close | {"calibrated": False}, close)
    assert "(uncalibrated) at TP8 and batch 2: New is fastest at context 8K to 1M;" in sentences[0]
    assert "but the lead is not clear at 8K to 1M;" in sentences[3]


@pytest.mark.parametrize(
    ("edit", "words"),
    [(None, "was skipped"), (untimed("wrong"), "had a wrong result"), (untimed("failed"), "failed")],
)
def test_one_layer_with_no_time_leaves_its_model_with_none(edit, words):
    edits = {"edits": {("New: HCA", 2**20): edit}}
    for sentence in answer(edits, edits)[::3]:
        assert f"with a time, New is fastest at context 8K to 64K; New {words} at 1M; at 64K, " in sentence


def test_nothing_has_a_time():
    edits = {"edits": dict.fromkeys(zip(LAYERS["name"], LAYERS["kv_len"], strict=True), untimed("rejected"))}
    sentences = answer(edits, edits)
    for sentence in sentences[::3]:
        assert sentence.endswith(": no two models can be ranked; Old and New were refused at 8K to 1M.")
    assert sentences[1] == "No layer has a prediction."
    nothing = pk.attention_costs(LAYERS, results_table([]))
    assert "Nothing was measured here." in findings.attention_answer(costs("predicted"), nothing, SOC)


def test_waiting_for_a_core_gives_no_winner_if_it_could_explain_the_lead():
    assert "but the lead is not clear at 8K to 1M (the machine was busy)" in answer(None, {"waits": 0.8})[3]
    assert "New is fastest at context 8K to 1M (the machine was busy)" in answer(None, {"waits": 0.2})[3]


def test_an_npu_and_a_cache_that_does_not_fit():
    assert answer(None, {"device": "npu:0"})[3].startswith("Measured here on npu:0 (Chip) at TP8")
    large = costs("predicted").assign(cache_bytes=lambda table: 10 * table["cache_bytes"])
    said = findings.attention_answer(large, costs("measured"), SOC)
    assert "25 GB for New and 240 GB for Old (too large for the chip);" in said


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"heads": 64}, "layers in one or more"),
        ({"heads": 64, "dense": 1, "CSA": 2}, "setting of Mine"),
        ({"heads": 64, "csa": 2}, "topk of Mine"),
        ({"heads": 64, "dense": -1}, "dense of Mine"),
        ({"heads": 60, "dense": 1}, "divisor of Mine's 60 heads"),
    ],
)
def test_a_bad_model_is_refused(model, words):
    with pytest.raises(pk.ContractError, match=words):
        pk.attention_layers({"Mine": model}, 8192)


def test_sources_are_never_mixed():
    with pytest.raises(pk.ContractError, match="one device or chip"):
        costs("measured", edits={("Old: dense", 8192): {"device": "npu:0"}})
    with pytest.raises(pk.ContractError, match="expected predicted rows"):
        findings.attention_answer(costs("measured"), costs("predicted"), SOC)
    with pytest.raises(pk.ContractError, match="one table"):
        findings.attention_answer(pd.concat([costs("predicted")] * 2), costs("measured"), SOC)
