import matplotlib.pyplot as plt
import pandas as pd
import pytest

import perfkit as pk
from perfkit import findings, plot

A5 = "Ascend950DT_9582"
DECODE = pk.grid(pk.Indexer, batch=[30, 31, 32, 33, 34], kv_len=65536, heads=32)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_figures_and_findings_of_predictions_say_what_they_are():
    results = pk.predictions([*DECODE, pk.Indexer(batch=9000, kv_len=65536)], soc=A5)
    origin = f"predicted for {A5}, 1 of 6 uncalibrated"
    assert origin in plot.scaling(results, "batch").get_title("left")
    assert findings.status(results) == f"6 of 6 rows have a time {origin}. None ran here."
    assert findings.verdicts(pk.compare(results), "vendor").startswith(f"As {origin}")
    assert "from batch 32 to 33" in findings.steps(results[:5], "batch")


def test_the_roofline_has_the_chips_ridge_and_each_rows_point():
    results = pk.predictions(DECODE, soc=A5)
    roof, dots = plot.roofline(results).lines
    assert tuple(roof.get_xydata()[1]) == pytest.approx((432.5 / 4, 432.5), rel=1e-3)
    assert list(dots.get_ydata()) == list(results["tflops"])
    assert list(dots.get_xdata()) == list(results["flops"] / results["bytes"])
    with pytest.raises(pk.ContractError, match="exactly one"):
        plot.roofline(pk.predictions(DECODE, soc=[A5, "Ascend910B4"]))
    with pytest.raises(pk.ContractError, match="whose roofs to draw"):
        plot.roofline(pk.predictions(DECODE, soc=pk.chip(A5, hbm_gb_per_s=900)))


def test_each_pipes_bars_end_at_its_time():
    found = pk.predict(pk.SparseAttention(kv_len=9000, quant="int8"), pk.Variant("vendor", label="$^$"), A5)
    ax = plot.predicted_pipes(found)
    ax.figure.canvas.draw()
    ends = {round(bar.get_center()[1]): bar.get_x() + bar.get_width() for bar in ax.patches}
    assert list(ends.values()) == pytest.approx([found.fixed_us, *found.pipes.values()])
    assert "uncalibrated" in ax.get_title("left")
    assert f"longest pipe is {found.bound}" in findings.limit(found)
    with pytest.raises(pk.ContractError, match=r"pk\.predict"):
        plot.predicted_pipes(pk.predictions(DECODE))


def test_pipes_that_are_nearly_level_are_not_ranked():
    case = pk.Indexer(batch=8, kv_len=65536, heads=64)
    level, clear = (pk.predict(case, soc=pk.chip(A5, hbm_gb_per_s=rate)) for rate in (4000, 400))
    assert "cannot tell it from transfer" in findings.limit(level)
    assert "cannot tell" not in findings.limit(clear)


def test_parity_marks_modified_kernels():
    judged = pd.DataFrame({"time_us": [10, 40], "predicted_us": [12, 30], "code": ["stock", "modified"]})
    judged = judged.assign(predicted_lo_us=5, predicted_hi_us=50, op="polar", product="910B")
    dots = plot.parity(judged).collections[1]
    assert dots.get_offsets().tolist() == [[10, 12], [40, 30]]
    assert [tuple(face) == (1, 1, 1, 1) for face in dots.get_facecolors()] == [False, True]


def test_bars_that_share_no_place_are_centred():
    results = pk.predictions(DECODE[:2], soc=A5).assign(variant=["a", "b"])
    assert [bar.get_center()[1] for bar in plot.bars(results, "batch").patches] == pytest.approx([0, 1])
