import subprocess
import sys

import pytest

from perfkit.chips import FIGURES, USER, Family, chip, family_of, known_chips
from perfkit.errors import ContractError


@pytest.mark.parametrize(
    ("soc", "cores", "ub_kib", "l2_mib", "tflops"),
    [
        ("Ascend910B1", 24, 192, 192, 363.7),
        ("Ascend910B4", 20, 192, 96, 245.8),
        ("Ascend910_9391", 24, 192, 192, 363.7),
        ("Ascend910_9372", 20, 192, 192, 294.9),
        ("Ascend950PR_957d", 28, 248, 96, 378.5),
        ("Ascend950PR_9589", 32, 248, 128, 432.5),
        ("Ascend950DT_9584", 32, 248, 112, 432.5),
        ("Ascend950DT_95A2", 36, 248, 128, 530.8),
    ],
)
def test_figures(soc, cores, ub_kib, l2_mib, tflops):
    found = chip(soc)
    assert (found.name, found.label, found.cube_cores, found.vector_cores) == (soc, soc, cores, 2 * cores)
    assert (found.ub_bytes, found.l1_bytes, found.l2_bytes) == (ub_kib << 10, 512 << 10, l2_mib << 20)
    assert found.cube_tflops == pytest.approx(tflops, abs=0.05)


def test_the_9362_has_the_clock_of_its_profiles():
    assert (chip("Ascend910_9362").clock_mhz, chip("Ascend910_9363").clock_mhz) == (1650, 1500)
    assert "profile" in chip("Ascend910_9362").sources["clock_mhz"]


def test_every_chip_has_its_family_and_a_source_for_each_figure():
    assert {each.product for each in known_chips()} == {"910B", "910C", "950PR", "950DT"}
    for each in known_chips():
        assert each.family is family_of(each.name)
        assert set(each.sources) == set(FIGURES)
        assert all("/" in source for source in each.sources.values())
    assert chip("Ascend910B2C").hbm_bytes is None


@pytest.mark.parametrize("spelling", ["950pr_957B", "ascend 950PR_957b", " Ascend950PR_957b\n"])
def test_other_spellings(spelling):
    assert chip(spelling).name == "Ascend950PR_957b"


@pytest.mark.parametrize(
    ("soc", "hint"),
    [("950DT", "Ascend950DT_9582"), ("A3", "Ascend910_9362"), ("H100", "full SoC"), ("", "full"), (9, "SoC")],
)
def test_a_product_or_an_unknown_name_is_refused(soc, hint):
    with pytest.raises(ContractError, match=hint) as caught:
        chip(soc, "plan")
    assert (caught.value.op, caught.value.argument, caught.value.value) == ("plan", "soc", soc)


def test_overrides_make_a_new_chip_and_say_so():
    fewer = chip("Ascend910B4", cube_cores=16)
    assert fewer.label == "Ascend910B4, cube_cores=16, vector_cores=32"
    assert fewer.sources["cube_cores"] == USER != fewer.sources["ub_bytes"]
    assert chip("Ascend910B4").cube_cores == 20
    added = chip("Ascend950PR_9589", name="Next", hbm_gb_per_s=3200)
    assert (chip(added).label, added.family, added.hbm_gb_per_s) == ("Next", Family.ASCEND_950, 3200)


@pytest.mark.parametrize(
    ("figure", "value"),
    [
        *[("cube_cores", value) for value in (0, 2.5, True, 10**6)],
        *[("clock_mhz", value) for value in (float("nan"), float("inf"), "fast")],
        *[("ub_bytes", None), ("cores", 8), ("name", "")],
    ],
)
def test_bad_figures(figure, value):
    with pytest.raises(ContractError) as caught:
        chip("Ascend910B4", **{figure: value})
    assert caught.value.argument == figure


def test_the_table_needs_no_torch():
    code = "import sys, perfkit.chips as c; c.chip('910B4'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
