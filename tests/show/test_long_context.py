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


def test_layers_of_several_ratios():
    model = {"heads": 64, "topk": 512, "csa": {2: 18, 4: 20}, "hca": {64: 1, 128: 0}}
    counts = pk.attention_costs(pk.attention_layers({"Mine": model}, 2**16, batch=1)).set_index("mode")
    assert counts["layers"].to_dict() == {"CSA (ratio 2)": 18, "CSA": 20, "HCA (ratio 64)": 1, "all": 39}
    assert counts["cache_bytes"]["all"] == 39 * 128 * 1024 + (18 * 2**15 + 20 * 2**14) * 1154 + 1024 * 1024


def test_a_plain_answer():
    predicted, totals, layer, measured, limits = answer()
    assert predicted == f"Predicted for {SOC} at TP8 and batch 2: New is fastest at 8K to 1M tokens."
    assert totals == (
        "At 1M, one step's attention is predicted to take 1 ms for New (2.5 GB of cache) and 4 ms for Old "
        "(24 GB)."
    )
    assert layer.endswith("100 µs for SWA and 400 µs for dense.")
    assert measured == (
        "Measured on cpu (Chip) at TP8 and batch 2, which is no evidence about an NPU: New is fastest at 8K "
        "to 1M tokens."
    )
    assert all(words in limits for words in ("cost and not quality", "compressor", "8-bit cache"))


@pytest.mark.parametrize(
    ("new_us", "words"),
    [
        ((900, 900, 900), ": Old is fastest at 8K to 1M tokens."),
        ((900, 100, 100), ": Old is fastest at 8K tokens, and New is fastest at 64K to 1M tokens."),
        ((100, 900, 100), ": New is fastest at 8K and 1M tokens, and Old is fastest at 64K tokens."),
        (
            (399, 100, 100),
            ": no model is clearly fastest at 8K tokens, and New is fastest at 64K to 1M tokens.",
        ),
        ((399, 401, 399), ": no model is clearly fastest at 8K to 1M tokens."),
    ],
)
def test_reversed_mixed_and_close_results_stay_on_their_own_side(new_us, words):
    for side, changed, unchanged in (("predicted", 0, 3), ("measured", 3, 0)):
        sentences = answer(**{side: {"new_us": new_us}})
        assert sentences[changed].endswith(words)
        assert sentences[unchanged].endswith(": New is fastest at 8K to 1M tokens.")


def test_an_error_that_two_predictions_share_cancels_and_one_of_two_measurements_does_not():
    close = {"new_us": (300, 300, 300), "error": 0.3}
    sentences = answer(close | {"calibrated": False}, close)
    assert sentences[0].endswith("(uncalibrated) at TP8 and batch 2: New is fastest at 8K to 1M tokens.")
    assert sentences[3].endswith(": no model is clearly fastest at 8K to 1M tokens.")


@pytest.mark.parametrize(
    ("edit", "words"),
    [(None, "was skipped"), (untimed("wrong"), "had a wrong result"), (untimed("failed"), "failed")],
)
def test_one_layer_with_no_time_leaves_its_model_with_none(edit, words):
    edits = {"edits": {("New: HCA", 2**20): edit}}
    sentences = answer(edits, edits)
    assert sentences[1].endswith("and an unknown time for New (2.5 GB).")
    for sentence in sentences[::3]:
        assert sentence.endswith(f"with a time, New is fastest at 8K to 64K tokens (New {words} at 1M).")


def test_nothing_has_a_time():
    edits = {"edits": dict.fromkeys(zip(LAYERS["name"], LAYERS["kv_len"], strict=True), untimed("rejected"))}
    sentences = answer(edits, edits)
    for sentence in sentences[::3]:
        assert sentence.endswith(": none is ranked, since Old and New were refused at 8K to 1M.")
    assert sentences[2] == "No layer has a prediction."
    nothing = pk.attention_costs(LAYERS, results_table([]))
    assert "Nothing was measured here." in findings.attention_answer(costs("predicted"), nothing, SOC)


def test_one_model_with_several_queries():
    tables = (costs(origin).query("model == 'New'").assign(q_len=2) for origin in ("predicted", "measured"))
    said = findings.attention_answer(*tables, SOC)
    assert "at TP8, batch 2 and q_len 2: there is only one model, so none is ranked." in said


def test_waiting_for_a_core_gives_no_winner_if_it_could_explain_the_lead():
    for waits, words in ((0.8, "no model is clearly fastest"), (0.2, "New is fastest")):
        sentence = answer(None, {"waits": waits})[3]
        assert sentence.startswith("Measured on a busy cpu")
        assert sentence.endswith(f": {words} at 8K to 1M tokens.")


def test_an_npu_and_a_cache_that_does_not_fit():
    assert answer(None, {"device": "npu:0"})[3] == (
        "Measured on npu:0 (Chip) at TP8 and batch 2: New is fastest at 8K to 1M tokens, and at 1M a step "
        "takes 1 ms for New and 4 ms for Old."
    )
    large = costs("predicted").assign(cache_bytes=lambda table: 10 * table["cache_bytes"])
    said = findings.attention_answer(large, costs("measured"), SOC)
    assert "New (25 GB of cache) and 4 ms for Old (240 GB), but the chip holds only 100 GB." in said


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"heads": 64}, "layers in one or more"),
        ({"heads": 64, "dense": 1, "CSA": 2}, "setting of Mine"),
        ({"heads": 64, "csa": 2}, "topk of Mine"),
        ({"heads": 64, "dense": -1}, "dense of Mine"),
        ({"heads": 64, "topk": 512, "csa": {1: 20}}, "csa ratio of Mine"),
        ({"heads": 64, "swa": {2: 20}}, "swa of Mine"),
        ({"heads": 60, "dense": 1}, "divisor of Mine's 60 heads"),
    ],
)
def test_a_bad_model_is_refused(model, words):
    with pytest.raises(pk.ContractError, match=words):
        pk.attention_layers({"Mine": model}, 8192)


def test_a_layer_is_never_counted_twice_or_with_more_queries_than_tokens():
    for layers in (pd.concat([LAYERS] * 2), LAYERS[:0]):
        with pytest.raises(pk.ContractError, match="each once"):
            pk.attention_costs(layers)
    with pytest.raises(pk.ContractError, match="8 tokens of q_len"):
        pk.attention_layers(MODELS, 4, q_len=8)


def test_sources_are_never_mixed():
    with pytest.raises(pk.ContractError, match="expected measured rows"):
        findings.attention_answer(costs("predicted"), pk.attention_costs(LAYERS), SOC)
    with pytest.raises(pk.ContractError, match="the predictions' chip"):
        findings.attention_answer(costs("predicted"), costs("measured"), "Ascend910B4")
    with pytest.raises(pk.ContractError, match="one device or chip"):
        costs("measured", edits={("Old: dense", 8192): {"device": "npu:0"}})
    with pytest.raises(pk.ContractError, match="expected predicted rows"):
        findings.attention_answer(costs("measured"), costs("predicted"), SOC)
    with pytest.raises(pk.ContractError, match="one table"):
        findings.attention_answer(pd.concat([costs("predicted")] * 2), costs("measured"), SOC)
