import io

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import perfkit as pk
from perfkit import findings, plot

plt.switch_backend("agg")
ODD = r"_<b>$\oops$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def results():
    times_us = {("base", 1024): 10, ("base", 8192): 80, (ODD, 1024): 20, (ODD, 8192): 20}
    rows = [
        {"variant": variant, "size": size, "case": f"n={size}", "samples_us": [time_us] * 9}
        | {
            "time_us": time_us,
            "time_lo_us": time_us - 1,
            "time_hi_us": time_us + 1,
            "tiling": {"tile": size // 8},
        }
        for (variant, size), time_us in times_us.items()
    ]
    setting = {"device": "cpu", "chip": "Chip", "origin": "measured", "cache": "cold", "op": "op"}
    return pd.DataFrame(rows).assign(**setting, status="ok", reason="", max_error=0.0)


def drawn(ax):
    ax.figure.savefig(io.BytesIO())
    return ax


def test_curves_hold_the_data_and_say_where_it_came_from(results):
    ax = drawn(plot.scaling(results, "tile"))
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[128, 10], [1024, 80]],
        [[128, 20], [1024, 20]],
    ]
    assert "measured on cpu (Chip), cold cache" in ax.get_title("left")
    assert len(ax.get_legend().texts) == 2


def test_bars_and_map_hold_the_data(results):
    assert [bar.get_width() for bar in drawn(plot.bars(results, "size")).patches] == [10, 80, 20, 20]
    ax = drawn(plot.speedup_map(pk.compare(results), ODD, "size", "op"))
    assert [text.get_text() for text in ax.texts] == ["0.50×", "4.00×"]


def test_rows_on_one_point_are_refused_and_not_averaged(results):
    with pytest.raises(pk.ContractError, match="one row for each op and variant"):
        plot.bars(results, "op")


def test_findings_follow_the_data(results):
    verdicts = findings.verdicts(pk.compare(results), ODD)
    assert "faster in 1 of 2, by 4.00× (n=8192); slower in 1 of 2, by 2.00× (n=1024)" in verdicts
    assert "<b>" not in verdicts._repr_html_()
    assert "8.00 for base" in findings.growth(results, "size")
    assert "from 10 (size 1,024) to 80 (size 8,192)" in findings.extremes(results, "size")
    assert "not evidence of how an NPU" in findings.status(results)
    assert "not evidence" not in findings.status(results.assign(device="npu:0"))


def test_figures_and_findings_take_a_comparison_by_another_column(results):
    results = results.assign(quant=[None, None, "int8", "int8"], variant="v", case=list("abcd"))
    results = results.drop(columns="max_error")
    comparison = pk.compare(results, by="quant")
    for subject in ("int8", "v"):
        assert findings.verdicts(comparison, subject, "size").startswith(
            "Against quant=None, int8 is faster in 1 of 2, by 4.00× (size 8,192)"
        )
    ax = drawn(plot.speedup_map(comparison, "int8", "size", "op"))
    assert [text.get_text() for text in ax.texts] == ["0.50×", "4.00×"]
    lines = drawn(plot.scaling(comparison, "size", "speedup")).lines
    assert [list(line.get_ydata()) for line in lines] == [[1, 1], pytest.approx([0.5, 4])]
    assert lines[0].get_color() != lines[1].get_color()
    assert "slower in 1" in findings.verdicts(pk.compare(results, "int8", by="quant"), None, "size")


def test_a_sweep_with_nothing_timed_still_shows():
    results = pk.sweep(pk.Indexer(kv_len=9), "vendor", "cpu", progress=False)
    comparison = pk.compare(results)
    axes = (
        plot.scaling(results, "kv_len"),
        plot.bars(results, "op"),
        plot.speedup_map(comparison, "vendor", "q_len", "op"),
    )
    assert {drawn(ax).get_title("left") for ax in axes} == {"nothing was timed"}
    assert "1 skipped (vendor)" in findings.status(results)
    assert "not timed" in findings.verdicts(comparison, "vendor")
    assert findings.growth(results, "kv_len") == findings.extremes(results, "kv_len") == "Nothing was timed."


def test_no_quantisation_is_a_group_of_its_own(results):
    ax = plot.bars(results.assign(quant=[None, "int8"] * 2), "quant")
    assert [label.get_text() for label in ax.get_yticklabels()] == ["none", "int8"]


@pytest.mark.parametrize(
    ("draw", "argument"),
    [
        (lambda results: plot.scaling(results, "case"), "x"),
        (lambda results: findings.growth(results.assign(size=[(1, 2), 3] * 2), "size"), "x"),
        (lambda results: plot.speedup_map(results, "base", "size", "op"), "comparison"),
        (lambda results: pk.compare(results.astype({"samples_us": str})), "results"),
    ],
)
def test_a_table_that_does_not_fit_is_named(results, draw, argument):
    with pytest.raises(pk.ContractError) as caught:
        draw(results)
    assert caught.value.argument == argument
