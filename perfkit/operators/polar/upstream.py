"""What a rebuild of upstream's polar may change (hicann/ops-math c4193324, e8adaac5 and 4a522bf2)."""

import re
from dataclasses import dataclass
from functools import partial

from perfkit.ascend.tools.checkout import Edit
from perfkit.ascend.tools.upstream import Recipe, SourceTiling, set_value
from perfkit.chips import Family
from perfkit.core.rules import Arguments, Operator
from perfkit.core.tiling import knob, refused_knob
from perfkit.operators.polar.case import Polar
from perfkit.operators.polar.contract import POLAR

FOLDER, EXPERIMENTAL_FOLDER = "math/polar", "experimental/math/polar"
_HOST = "op_host/**/polar_tiling.cpp"


@dataclass(frozen=True)
class _Tiling(SourceTiling):
    merge_axes: None = refused_knob("upstream has no such switch, so it needs new kernel code")
    reuse_trig: None = refused_knob("upstream has no such switch, so it needs new kernel code")


@dataclass(frozen=True)
class SimtTiling(_Tiling):
    threads: int | None = knob((128, 256, 512, 1024, 2048))

    def edits(self) -> list[Edit]:
        return set_value(f"{FOLDER}/op_kernel/**/polar_simt.h", "POLAR_THREAD_DIM", self.threads)


@dataclass(frozen=True)
class SimdTiling(_Tiling):
    prefer_multi_core: bool | None = knob((False, True))
    extra_bytes: int | None = knob(range(0, 2**18), search=(0, 2**16, 2**17))
    extra_buffers: int | None = knob(range(0, 65), search=(0, 4, 12))
    tile: None = refused_knob("the framework derives it from UB; extra_bytes and extra_buffers shrink it")
    threads: None = refused_knob("its threads compute at most 7 elements of a tile")

    def edits(self) -> list[Edit]:
        if not (self.extra_bytes or self.extra_buffers or self.prefer_multi_core is not None):
            return []
        switch = "true" if self.prefer_multi_core else "false"
        call = re.compile(r"\bbrcBaseTiling\.DoTiling\((\s*)\)")
        return [
            Edit(f"{FOLDER}/{_HOST}", call, f"{self.extra_bytes or 0}, {self.extra_buffers or 0}, {switch}")
        ]


@dataclass(frozen=True)
class ExperimentalTiling(_Tiling):
    # A larger tile than upstream's 2048 may not fit in UB.
    tile: int | None = knob((128, 256, 512, 1024, 2048))
    min_per_core: int | None = knob((256, 512, 1024, 2048, 4096, 8192, 16384))

    def edits(self) -> list[Edit]:
        host = f"{EXPERIMENTAL_FOLDER}/{_HOST}"
        return set_value(host, "POLAR_TILE_LEN", self.tile) + set_value(
            host, "MIN_PER_CORE", self.min_per_core
        )


def _polar_of(_arguments: Arguments) -> Operator:
    return POLAR


_recipe = partial(Recipe, case_type=Polar, operator=POLAR, operator_of=_polar_of)
_on_950 = partial(_recipe, family=Family.ASCEND_950, folder=FOLDER)

BUILDS = [
    _on_950(tiling=SimtTiling, build="simt", own_file="polar_simt.h", commit="e8adaac5"),
    _on_950(tiling=SimdTiling, build="simd", own_file="polar_dag.h", commit="4a522bf2"),
    _recipe(
        family=Family.A2_A3,
        folder=EXPERIMENTAL_FOLDER,
        tiling=ExperimentalTiling,
        build="experimental",
        options=("--experimental",),
    ),
]
