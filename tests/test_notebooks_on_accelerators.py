"""Notebooks 01 and 02 with an accelerator's variants, tilings and refusals. The times are made up."""

import zlib
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest

import perfkit as pk
from perfkit.chips import Family
from perfkit.core.registry import find_kernel
from perfkit.core.results import results_table
from perfkit.core.variant import as_variant
from perfkit.errors import as_list
from perfkit.kernels.triton.target import Target, aiming_at
from perfkit.workers.outcome import outcome_of

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
TARGETS = [
    Target("Ascend910B4", Family.A2_A3, 20, 40, id),
    Target("Ascend950PR_9589", Family.ASCEND_950, 32, 64, id),
    Target("H100", None, 132, 1056, id, 227 * 1024, True),
]


def dry_row(case, variant, device, target):
    row = {"case": repr(case), "op": case.op, "variant": variant.label, **case.columns(), "status": "ok"}
    row |= {"device": device, "chip": target.name, "origin": "measured", "cache": "cold", "run": "one"}
    row["definition"] = variant.definition
    try:
        arguments = case.check_inputs(case.outline(), target.name if target.is_npu else None, False)
        with aiming_at(target):
            launch = find_kernel(type(case), variant.name, device, case.op).launch(
                variant, case.op, arguments
            )
    except pk.ContractError as error:
        return row | {
            "status": outcome_of(error).status,
            "reason": str(error),
            "tiling": {},
            "samples_us": [],
        }
    time_us = 5 + case.bytes / 1e6 * (1 + zlib.crc32(variant.label.encode()) % 5)
    row |= dict.fromkeys(("time_us", "time_lo_us", "time_hi_us"), time_us) | {"samples_us": [time_us] * 9}
    return row | {"tiling": launch.tiling, "reason": "", "max_error": 0.0, "bytes": case.bytes}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("name", ["01_polar_simd_vs_simt", "02_sparse_attention"])
def test_only_the_device_parameter_changes(name, target, monkeypatch):
    def dry_sweep(cases, variants, device, **_):
        cases = cases if isinstance(cases, list) else [cases]
        chosen = [as_variant(variant, "sweep") for variant in as_list(variants)]
        return results_table(dry_row(case, variant, device, target) for case in cases for variant in chosen)

    def small_loss(cases, *rest, real=pk.quantisation_loss):
        return real(pk.Pipeline(kv_len=8192, heads=8), *rest)

    doubles = {"sweep": dry_sweep, "quantisation_loss": small_loss}
    doubles["copy_floor"] = lambda results, effort: results.assign(floor_ratio=results["time_us"] / 4)
    for attribute, double in doubles.items():
        monkeypatch.setitem(vars(pk), attribute, double)
    monkeypatch.chdir(NOTEBOOKS)
    cells = [cell.source for cell in nbformat.read(f"{name}.ipynb", 4).cells if cell.cell_type == "code"]
    names = {}
    for source in [cells[0], f"device = {'npu' if target.is_npu else 'cuda'!r}", *cells[1:]]:
        exec(source, names)
        plt.close("all")

    everything = names["everything"]
    lacks_simt = everything["variant"].str.startswith("simt") & (target.family == Family.A2_A3)
    assert set(everything["status"][~lacks_simt]) == {"ok"}
    assert all("no SIMT unit" in reason for reason in everything["reason"][lacks_simt])
    if "attentions" in names:
        assert ("vendor" in set(names["attentions"]["variant"])) == target.is_npu
