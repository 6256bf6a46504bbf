"""Polar's constants for a 950, the kernels that they are fitted to, and the map that follows from them."""

import pandas as pd
import pytest

import perfkit as pk
from benchmarks import fit_vector_kernels
from perfkit.ascend.model.costs import priors_of

SIMT, SIMD = (pk.Variant("vendor", build=build) for build in ("simt", "simd"))
SPREAD = pk.Variant("vendor", build="simd", prefer_multi_core=True)


@pytest.fixture(scope="module")
def kernels():
    return fit_vector_kernels.Kernels()


@pytest.fixture(scope="module")
def left_out(kernels):
    return kernels.left_out()


def verdict(abs, angle, variant=SIMD):
    case = pk.Polar(abs, angle)
    return pk.compare_predictions(pk.predict(case, variant), pk.predict(case, SIMT))["verdict"].item()


def test_the_shipped_constants_and_ranges_are_the_fit(kernels, left_out):
    constants = kernels.constants(left_out)
    assert fit_vector_kernels.differences(constants) == []
    assert len(fit_vector_kernels.differences(constants * 1.05)) == 2 * len(fit_vector_kernels.SHIPPED) + 2
    shipped = pk.Calibration.published().constants["950"]
    for name in (*fit_vector_kernels.SHIPPED, "thread_cycles", "trig_cycles", "tile_slowdown"):
        assert shipped[name] == pytest.approx(priors_of("950")[name].value), name


def test_kernels_that_were_left_out_are_predicted(left_out):
    errors = left_out["error"].abs().groupby(left_out["kernel"]).mean()
    assert errors.median() < 0.15
    assert errors.quantile(0.9) < 0.35


def test_a_kernel_that_is_left_out_has_no_effect_on_its_fit(kernels):
    changed = fit_vector_kernels.Kernels()
    changed.rows.loc[changed.rows["kernel"] == "copy", "time_us"] *= 10
    assert changed.fit(without="copy").x == pytest.approx(kernels.fit(without="copy").x)
    assert changed.fit().x != pytest.approx(kernels.fit().x, abs=0.1)


def test_short_rows_cost_nothing_in_the_timings_or_in_the_model(left_out):
    short_rows = left_out[left_out["form"].str.contains("x37 |x101 ")]
    assert len(short_rows) == 2
    assert (short_rows["error"] > -0.05).all()
    short, long = (pk.predict(pk.Polar((2**24 // row, row), (row,)), SIMD).time_us for row in (8, 512))
    assert short == pytest.approx(long, rel=0.05)


def test_every_timing_is_a_published_one(shared, kernels):
    published = pd.read_csv(shared / "measurements/ascend950-kernels.csv")
    is_pipe_time = kernels.rows["style"] == "simt_ub"
    assert set(kernels.rows["time_us"][is_pipe_time]) <= set(published["vec_us"])
    columns = ["elements", "read_bytes", "written_bytes", "time_us"]
    theirs = published[["elements", "bytes_read", "bytes_written", "time_us"]]
    ours = kernels.rows.loc[~is_pipe_time, columns]
    assert set(ours.itertuples(index=False, name=None)) <= set(theirs.itertuples(index=False, name=None))


def test_simt_wins_a_small_broadcast_only_because_simd_leaves_it_on_one_core():
    assert verdict((64, 64), (64,)) == "slower"
    assert verdict((64, 64), (64,), SPREAD) != "slower"
    assert verdict((64, 64), (64, 64)) == "unclear"
    assert verdict((4096, 4096), (4096,)) == "faster"


def test_a_tile_that_is_not_whole_blocks_pays_for_a_simt_call():
    tails_us = [
        pk.predict(pk.Polar((4096, row), (4096, 1)), SIMD).parts["vector", "SIMT tails"]
        for row in (1000, 1001)
    ]
    assert tails_us[0] == 0 < tails_us[1]


@pytest.mark.parametrize("variant", [SIMT, SIMD])
def test_a_prediction_says_that_polar_was_never_timed(variant):
    prediction = pk.predict(pk.Polar((2**20,), (2**20,)), variant)
    assert not prediction.calibrated
    assert f"no timing of polar ({variant.build}) on 950" in repr(prediction)
