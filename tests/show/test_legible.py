"""Figures and pages stay legible with Chinese labels, long labels and extreme numbers."""

import io
import itertools
import re
import warnings

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

import perfkit as pk
from perfkit import plot
from perfkit.display import short
from perfkit.show.labels import cut, safe_text
from perfkit.show.report import figures
from perfkit.show.report.parts import Code, Figure, Part
from perfkit.show.report.privacy import Mask
from perfkit.show.report.render import page_of

plt.switch_backend("agg")
PREDICTED = pk.predictions(pk.grid(pk.Indexer, batch=[1, 2, 4], kv_len=8192))
# Simplified, traditional and rare characters, full-width signs, and what is not a valid formula.
CHINESE = ["优化前", "優化後", "龘㐀\U0002cb5a（甲）\u3000$\\oops$"]
LONG = [f"mine({'stages=4, ' * 8}swizzle={number}, {'unroll=128, ' * 8}order='row')" for number in range(3)]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def table(labels):
    rows = PREDICTED.assign(name=labels, op=labels[0])
    return pd.concat(rows.assign(variant=label) for label in labels)


def compared(labels, speedups):
    rows = table(labels)[:3].assign(baseline=labels[1], verdict="faster")
    return rows.assign(speedup=speedups, speedup_lo=speedups, speedup_hi=speedups)


DRAWINGS = {
    "scaling": lambda labels: plot.scaling(table(labels), "batch"),
    "bars": lambda labels: plot.bars(table(labels), "name"),
    "map": lambda labels: plot.speedup_map(compared(labels, 2.0), labels[0], "name", "variant"),
    "intervals": lambda labels: figures.speedups(compared(labels, 2.0), pd.Series(labels), *labels[:2]),
    "panel": lambda labels: plot.scaling(table(labels), "batch", ax=plot.panels(2)[1]),
}


def saved(ax):
    with warnings.catch_warnings():
        # matplotlib warns of a missing glyph, and of a layout that leaves no room for the axes.
        warnings.simplefilter("error", UserWarning)
        ax.figure.savefig(io.BytesIO(), format="png")
    return ax


@pytest.mark.parametrize("kind", DRAWINGS)
def test_a_saved_figure_has_every_chinese_character(kind):
    ax = saved(DRAWINGS[kind](CHINESE))
    assert "優化後" in "".join(words.get_text() for words in ax.figure.findobj(Text))


def test_the_users_own_axes_get_the_font_and_keep_their_size_and_settings():
    family = plt.rcParams["font.family"].copy()
    figure, ax = plt.subplots(figsize=(9, 6))
    plot.bars(table([*CHINESE[:2], LONG[0]]), "name", ax=ax).set_xlabel("耗时")
    saved(ax)
    assert (list(figure.get_size_inches()), plt.rcParams["font.family"]) == ([9, 6], family)


@pytest.mark.parametrize("kind", DRAWINGS)
def test_long_labels_stay_in_the_figure_and_leave_room_for_the_axes(kind):
    ax = saved(DRAWINGS[kind](LONG))
    page, drawn = ax.figure.bbox_inches, ax.figure.get_tightbbox()
    assert page.padded(0.05).contains(*drawn.min)
    assert page.padded(0.05).contains(*drawn.max)
    assert page.width <= 10
    assert ax.bbox.width / ax.figure.dpi > 2.5
    assert ax.bbox.height / ax.figure.dpi > 0.8
    for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert not any(first.overlaps(second) for first, second in itertools.pairwise(boxes))
    words = " ".join(words.get_text() for words in ax.figure.findobj(Text))
    assert all(f"swizzle={number}" in words for number in range(3))


@given(st.sets(st.lists(st.sampled_from(["a" * 70, "行" * 30, "1", "2", " "]), max_size=6).map("".join)))
def test_different_labels_stay_different_when_they_are_cut(labels):
    assert len(set(cut(labels))) == len(labels)


def test_a_cut_keeps_numbers_whole_and_a_chinese_character_is_two_columns():
    assert cut([f"my_kernel(block_m=1024, {'x=1, ' * 30}last=123456789012)"]) == [
        "my_kernel(block_m=1024 … 123456789012)"
    ]
    assert safe_text("行广播列广播", 6) == "行广播\n列广播"


def test_long_text_without_spaces_keeps_both_ends():
    assert re.fullmatch(r"开始错+ \[\.\.\.\] 错+原因", short(f"开始{'错' * 400}原因"))


def test_a_map_writes_extreme_speedups_in_digits():
    ax = plot.speedup_map(compared(CHINESE, [213.4, 1.25, 0.0047]), CHINESE[0], "batch", "op")
    assert [words.get_text() for words in ax.texts] == ["213×", "1.25×", "0.0047×"]
    assert [words.get_text() for words in ax.figure.axes[1].get_yticklabels()] == ["0.0047×", "1.00×", "213×"]


def test_an_axis_of_whole_numbers_has_no_ticks_between_them():
    rows = pd.concat([PREDICTED] * 6).assign(at=range(20, 38))
    for ax in (plot.scaling(rows, "at"), figures._ranked(rows)):
        assert not any(ax.get_xticks() % 1)


@pytest.mark.parametrize("suffix", [".html", ".md"])
def test_a_report_names_missing_glyphs_and_shows_a_long_script(tmp_path, suffix):
    def draw():
        return plot.bars(PREDICTED[:1].assign(variant="优化\U00020bb7"), "variant")

    script = Code("\n".join(f"line{number} = 1" for number in range(200)))
    part = Part("Polar", [], [Figure("Time.", draw)], code=[script])
    page, _ = page_of("Title", [part], tmp_path / f"report{suffix}", Mask())
    assert "fonts lack \U00020bb7 (U+20BB7), so" in page
    assert script.source in page
    assert "<details" not in page
