"""Whether the Triton polar kernels have upstream's structure, from the compiler's IR and the launches."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import perfkit as pk
from benchmarks.triton_counts import Count
from perfkit.ascend.tools import compiler, toolchain
from perfkit.chips import Family
from perfkit.core.registry import find_kernel
from perfkit.kernels.triton.target import Step, Target, aiming_at
from perfkit.kernels.triton.tiling import padded
from perfkit.operators.polar import cpu_trig

BROADCASTS = {"a row of 64 angles": pk.Polar((65536, 64), (64,)), "one angle": pk.Polar((2**24,), ())}
RANK_3 = pk.Polar((4096, 8, 64), (4096, 1, 64))
LEAST_FILL = 0.85
# On chip, a row is padded to 32 bytes.
ALIGNMENT = 8


def front_end_ir(case: pk.Case, variant: Any, soc: str) -> list[str]:
    """Return what the front end gives to the compiler for each kernel. Raises unless the check passes."""
    texts, verdict, wheels = {}, compiler._verdict, toolchain.folder() / "wheels"

    def keeping_ir(kernel: str, status: int, log: str, folder: Path) -> compiler.Compiled:
        texts[kernel] = "".join(path.read_text() for path in folder.glob("lowered.mlir"))
        return verdict(kernel, status, log, folder)

    # A cached verdict has no IR, so the cache is a new one.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.object(toolchain, "folder", lambda: Path(cache)),
        mock.patch.object(compiler, "_verdict", keeping_ir),
    ):
        Path(cache, "wheels").symlink_to(wheels)
        check = pk.compile_check(case, variant, soc)
    if not check.ok:
        raise RuntimeError(check.reason)
    return [texts[kernel.kernel] for kernel in check.kernels]


def first_loop(ir: str) -> str:
    """Return the loop over tiles or elements. A later one runs only after a very large angle."""
    loop = re.search(r"^( +)[^\n]*scf\.for .*?^\1}", ir, re.MULTILINE | re.DOTALL)
    assert loop
    return loop[0]


def has_polynomial(ir: str) -> bool:
    """Return whether the first loop uses all the terms of the CPU's polynomial, and no library function."""
    loop = first_loop(ir)
    constants = re.findall(r"arith\.constant (?:dense<)?(-?\d+\.\d+(?:[eE][-+]\d+)?)", ir)
    has_terms = all(
        any(math.isclose(abs(float(constant)), abs(term), rel_tol=1e-6) for constant in constants)
        for term in (*cpu_trig._SINE, *cpu_trig._COSINE)
    )
    return has_terms and "math.floor" in loop and not re.search(r"math\.(sin|cos)", loop)


def angles_in_a_step(ir: str) -> int:
    """Return how many sines one step of the first loop takes. The polynomial starts with a `floor`."""
    shape = re.search(r"math\.(?:floor|sin) .*? : (?:tensor<([\dx]+)x)?f32", first_loop(ir))
    return math.prod(map(int, (shape[1] or "1").split("x"))) if shape else 0


def launch_of(case: pk.Polar, soc: str) -> dict[str, Any]:
    """Return the arguments of the default `simd` launch."""
    chip, arguments = pk.chip(soc), case.check_inputs(case.outline(), contents=False)
    steps: list[Step] = []
    with aiming_at(Target(chip.name, chip.family, chip.cube_cores, chip.vector_cores, steps.append)):
        find_kernel(case, "simd", "npu", case.op).at_default_tiling(**arguments)
    return steps[0].arguments


def computed_elements(launch: dict[str, Any]) -> int:
    """Return the elements of all tiles, with their padding."""
    extents = [padded(launch[name]) for name in ("STEP", "SIZE_1", "SIZE_2", "SIZE_3") if launch.get(name)]
    if launch.get("ROW"):
        extents.append(launch["HEAD"] + launch["TAIL"])
    in_tiles = launch["tiles"] * math.prod(extents[:-1]) * max(extents[-1], ALIGNMENT)
    split_rows = 0 if launch.get("ROW") else launch["pairs"].numel() // 2 // launch["split_size"]
    return int(in_tiles + split_rows * launch.get("TAIL", 0))


def counts(soc: str) -> list[Count]:
    rows: list[Count] = []
    for name, case in BROADCASTS.items():
        (ir,), launch = front_end_ir(case, "simd", soc), launch_of(case, soc)
        tile = computed_elements(launch) // launch["tiles"]
        share = angles_in_a_step(ir) / tile
        rows.append((f"simd: sines for each output element, with {name}", share, "1", share == 1))
    is_shared = has_polynomial(ir)
    rows.append(("simd: uses the shared polynomial", is_shared, "True", is_shared))
    rows.append(("simd: elements in a default tile", tile, "", True))
    *_, reusing = front_end_ir(RANK_3, pk.Variant("simd", reuse_trig=True), soc)
    sines = angles_in_a_step(reusing)
    rows.append(("simd: sines in a tile with reuse_trig", sines, "0", sines == 0))
    if pk.chip(soc).family == Family.ASCEND_950:
        (ir,) = front_end_ir(RANK_3, "simt", soc)
        is_shared, loads = has_polynomial(ir), first_loop(ir).count("tt.load")
        rows.append(("simt: uses the shared polynomial", is_shared, "True", is_shared))
        rows.append(("simt: loads in a step, at rank 3", loads, "2, so no stride", loads == 2))
    for row in (65, 1025, 4097, 3):
        case = pk.Polar((4096, row), (row,))
        fill = case.elements / computed_elements(launch_of(case, soc))
        target, is_met = (f"at least {LEAST_FILL}", fill >= LEAST_FILL) if row == 65 else ("", True)
        rows.append((f"simd: share of a tile that rows of {row} fill", fill, target, is_met))
    return rows
