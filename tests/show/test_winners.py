"""The short answers read rightly when the result is reversed, mixed, absent or disturbed."""

import math
import re

import numpy as np
import pandas as pd
import pytest

import perfkit as pk
from perfkit import findings
from perfkit.core.case_data import case_columns
from perfkit.core.results import results_table

SIZES = (2**8, 2**12, 2**16, 2**20)
SOURCE = "Measured on cpu (Made-up), not on an NPU: "
NOISE = np.tile([0.9, 1.1], 8)
WHERE = {"device": "cpu", "chip": "Made-up", "origin": "measured", "cache": "cold", "run": "one"}


def row_of(case, variant, speedup):
    """A speed-up of 1 is noisy. "busy" waited for a core, and another word is a status."""
    row = case_columns(case) | WHERE | {"variant": variant, "status": "ok", "reason": ""}
    if speedup in ("skipped", "wrong", "failed"):
        return row | {
            "status": speedup,
            "reason": "Traceback\nit has no such unit. Try again",
            "samples_us": [],
        }
    samples_us = (
        np.full(16, 100.0) if speedup is None else 100 * NOISE / (0.25 if speedup == "busy" else speedup)
    )
    waits_us = 0.9 * samples_us * (speedup == "busy")
    return row | {"time_us": np.median(samples_us), "samples_us": [*samples_us], "waits_us": [*waits_us]}


def comparison(speedups, of_rank_4=None, name="new"):
    rows = []
    for extra_axes, listed in (((), speedups), ((1, 1, 1), of_rank_4 or ())):
        for size, speedup in zip(SIZES, listed, strict=False):
            case = pk.Polar((*extra_axes, size), (size,))
            rows += [row_of(case, "old", None), row_of(case, name, speedup)]
    return pk.compare(results_table(rows), "old")


@pytest.mark.parametrize(
    ("speedups", "of_rank_4", "expected"),
    [
        (
            [1, 1, 1.5, 4],
            [1, 1, 3, 11],
            "new wins against old from 64K elements, by 1.5× to 11×, and by more at higher rank. "
            "Below that the two cannot be told apart.",
        ),
        (
            [1, 1, 0.25, 0.25],
            [1, 1, 0.5, 0.5],
            "old wins against new from 64K elements, by 2.0× to 4.0×, and by less at higher rank. "
            "Below that the two cannot be told apart.",
        ),
        ([2] * 4, [2] * 4, "new wins against old from 256 to 1M elements, by 2.0×."),
        (
            [0.5, 0.5, 2, 2],
            None,
            "new wins against old from 64K elements, by 2.0×. Below that old wins, by 2.0×.",
        ),
        (
            [2, 1, 1, 1],
            None,
            "new wins against old at 256 elements, by 2.0×. Above that the two cannot be told apart.",
        ),
        (
            [2, 0.5, 1, 3],
            [1, 1, 1, 3],
            "new wins against old at 1M elements, by 3.0×. Below that new wins some cases at 256 elements, "
            "by up to 2.0×, and old wins some cases at 4K elements, by up to 2.0×.",
        ),
        ([0.5] * 4, [2] * 4, "the winner, by 2.0×, is old with rank below 2, else new."),
        ([1] * 4, None, "new and old cannot be told apart."),
        (
            [2, 2, 2, "busy"],
            None,
            "new wins against old from 256 to 64K elements, by 2.0×. "
            "But the machine was too busy to judge a case at 1M elements.",
        ),
        (
            [2, 2, 2, 2],
            ["busy"] * 4,
            "new wins some cases, by 2.0×. "
            "But the machine was too busy to judge some cases from 256 to 1M elements.",
        ),
        (
            [2, "busy", "busy", "busy"],
            None,
            "most cases have no verdict, because the machine was too busy to judge some cases from 4K to 1M "
            "elements. Among the rest, new wins against old at 256 elements, by 2.0×.",
        ),
        (["busy"] * 4, None, "nothing can be ranked, because the machine was too busy to judge any case."),
        (["skipped"] * 4, None, "nothing can be ranked, because new was skipped (it has no such unit)."),
        (
            ["wrong", 2, 2, "failed"],
            None,
            "new wins against old from 4K to 64K elements, by 2.0×. But new gave a wrong result in a case at "
            "256 elements; new failed in a case at 1M elements (it has no such unit).",
        ),
    ],
)
def test_wins(speedups, of_rank_4, expected):
    assert findings.wins(comparison(speedups, of_rank_4), "elements", trend="rank") == SOURCE + expected


def test_a_baseline_without_a_time_is_named():
    table = pk.compare(comparison(["skipped"] * 4), "new")
    assert findings.wins(table, "elements", "old").endswith("because new was skipped (it has no such unit).")


def test_asking_about_the_baseline_describes_its_rivals():
    text = findings.wins(comparison([0.5] * 4), "elements", "old")
    assert text == SOURCE + "old wins against new from 256 to 1M elements, by 2.0×."


def test_the_cause_is_given_when_nothing_was_timed():
    stamped = "RuntimeError: call failed\n分块超出 UB\n\n[ERROR] 2025-01-01-12:00:00 (PID:12) ERR00100 PTA"
    failed = comparison(["failed"] * 4).query("variant == 'new'").assign(reason=stamped)
    text = findings.wins(pk.compare(failed), "elements")
    assert text == SOURCE + "nothing can be ranked, because new failed (分块超出 UB)."
    assert findings.wins(failed.head(0), "elements") == "Nothing was timed."


def test_the_source_of_the_numbers_comes_first():
    table = comparison([2] * 4)
    assert findings.wins(table, "elements", hardware="AVX2").startswith(
        "Measured on cpu (Made-up) with AVX2, "
    )
    assert findings.wins(table.assign(device="npu:0"), "elements").startswith("Measured on npu:0 (Made-up): ")
    predicted = table.assign(origin="predicted")
    assert findings.wins(predicted, "elements").startswith("Predicted for Made-up, uncalibrated: ")
    with pytest.raises(pk.ContractError, match="more than one origin"):
        findings.wins(pd.concat([table, predicted]), "elements")


def test_any_column_of_numbers_will_do():
    table = comparison([1, 2, 2, 2])
    table["kv_len"] = table["elements"] - 1
    assert "from context 4K, by" in findings.wins(table, "kv_len")
    for x in ("abs", "nothing"):
        with pytest.raises(pk.ContractError, match=x):
            findings.wins(table, x)
    with pytest.raises(pk.ContractError, match=r"pk\.compare"):
        findings.wins(table.drop(columns="verdict"), "elements")


DEFAULT, FASTEST = pk.Variant("mine"), pk.Variant("mine", rows=64)


@pytest.mark.parametrize(
    ("best", "gain", "code", "expected"),
    [
        (FASTEST, 4, "", "use mine(rows=64), which is 4.0× as fast as the default tiling (3.6× to 4.4×)."),
        (FASTEST, math.nan, "", "which works where the default tiling does not."),
        (FASTEST, 4, "budget", "There may be a better one: the budget was too small, so raise budget_s."),
        (DEFAULT, 1, "waiting", "for now, because the machine was busy"),
        (DEFAULT, 1, "", "keep the default tiling of mine, which is the best of those tried."),
    ],
)
def test_tuned_agrees_with_the_map_and_never_calls_the_default_tuned(best, gain, code, expected):
    tilings = pd.DataFrame({"variant": [FASTEST.label, DEFAULT.label], "rows": [64, 16], "status": "ok"})
    tilings = tilings.assign(speedup=[4.43, 1], reason="")
    elsewhere = comparison([1, 2, 2, "busy"], name=best.label)
    tuning = pk.Tuning(best, DEFAULT, gain, 0.9 * gain, 1.1 * gain, 2, tilings, elsewhere, code)
    text = findings.tuned(tuning, elsewhere, "elements")
    assert expected in text
    assert len(re.findall(r"\.(?:\s|$)", text)) <= 5
    assert ("mine(rows=64) looked 4.4× as fast, but that was not confirmed" in text) == (best == DEFAULT)
    assert ("the tuned kernel wins against old from 4K to 64K elements" in text) == (best != DEFAULT)
