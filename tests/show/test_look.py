"""What all figures promise: lasting colours, their source, and predictions drawn unlike measurements."""

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_hex

import perfkit as pk
from perfkit import plot
from perfkit.show.series import points
from perfkit.show.style import colour_of, looks

plt.switch_backend("agg")
PREDICTED = pk.predictions(pk.grid(pk.Indexer, batch=[1, 2], kv_len=8192))
# A stand-in for a sweep of the same cases.
MEASURED = PREDICTED.assign(origin="measured", device="npu:0", samples_us=[[9.0] * 9] * 2)
BOTH = pd.concat([MEASURED, PREDICTED])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def of_variants(labels):
    return pd.concat(MEASURED.assign(variant=label) for label in labels)


@given(
    st.lists(
        st.sampled_from(["simd", "tiled", "vendor"]) | st.text(min_size=1),
        min_size=1,
        max_size=6,
        unique=True,
    )
)
def test_a_variant_keeps_its_colour_unless_another_has_it_and_no_two_look_alike(labels):
    drawn = [
        look
        for *_, look in looks(
            points("test", of_variants(labels), "time_us", "batch", by="variant"), "variant"
        )
    ]
    own = [colour_of(label) for label in labels]
    assert all(
        look.colour == colour or own.count(colour) > 1 for look, colour in zip(drawn, own, strict=True)
    )
    assert set(own) <= {look.colour for look in drawn}
    assert len({look.colour for look in drawn}) == len(labels)
    assert len({look.marker for look in drawn}) == len(labels)


def test_a_tilings_colour_is_the_same_in_every_figure_and_process():
    results = of_variants(["mine", "simd(tile=256)"])
    colours = [
        plot.scaling(results, "batch").lines[1].get_color(),
        plot.bars(results[2:], "batch").patches[0].get_facecolor(),
        plot.roofline(results, by="variant").containers[1][0].get_color(),
    ]
    assert {to_hex(colour) for colour in colours} == {"#cc79a7"}


def test_predictions_are_hollow_and_never_joined_to_measurements():
    ax = plot.scaling(BOTH, "batch")
    assert [(line.get_label(), line.get_linestyle()) for line in ax.lines] == [
        ("vendor, measured", "-"),
        ("vendor, predicted", "--"),
    ]
    faces = [
        *(line.get_markerfacecolor() for line in ax.lines),
        *(bars[0].get_facecolor() for bars in plot.bars(BOTH, "batch").containers[1::2]),
        *(dots[0].get_markerfacecolor() for dots in plot.roofline(BOTH).containers),
    ]
    assert [to_hex(face) == "#ffffff" for face in faces] == [False, True] * 3
    outlines = [
        plot.speedup_map(pk.compare(rows), "vendor", "batch", "op").patches for rows in (MEASURED, PREDICTED)
    ]
    assert list(map(len, outlines)) == [0, 2]


def test_two_devices_are_never_one_curve():
    ax = plot.scaling(MEASURED.assign(device=["cpu", "npu:0"]), "batch")
    assert [line.get_label() for line in ax.lines] == ["vendor, cpu", "vendor, npu:0"]


@pytest.mark.parametrize(
    ("draw", "unit", "source"),
    [
        (lambda _, ax: plot.scaling(MEASURED, "kv_len", by="batch", ax=ax), "(tokens)", "measured on npu:0"),
        (lambda _, ax: plot.bars(PREDICTED, "batch", "cube_us", ax=ax), "cube (µs)", "predicted for Ascend"),
        (lambda _, ax: plot.roofline(MEASURED, ax=ax), "TFLOPS", "measured on npu:0"),
        (lambda _, ax: plot.predicted_pipes(pk.predict(pk.Polar(8, 8)), ax=ax), "µs", "predicted for Ascend"),
        (lambda profile, ax: plot.pipes(profile, ax=ax), "share", "not measured on npu:0"),
        (lambda profile, ax: plot.core_balance(profile, ax=ax), "µs", "not measured on npu:0"),
        (lambda profile, ax: plot.timeline(profile, ax=ax), "µs", "not measured on npu:0"),
    ],
)
def test_a_figure_draws_where_it_is_told_with_unit_and_source(tmp_path, draw, unit, source):
    (ax,) = plot.panels(1)
    assert draw(pk.read_profile(pk.write_example(tmp_path)), ax) is ax
    assert len(plt.get_fignums()) == 1
    assert unit in ax.get_xlabel() + ax.get_ylabel()
    assert source in ax.get_title("left")


@pytest.mark.parametrize("draw", [plot.pipes, plot.core_balance, plot.timeline])
def test_a_profiles_figure_refuses_a_table(draw):
    with pytest.raises(pk.ContractError, match="expected a profile"):
        draw(PREDICTED)
