"""A whole built-in operator in one file. A test loads it as `perfkit/operators/negate/registration.py`."""

from dataclasses import dataclass

import numpy as np
import torch

from perfkit.ascend.model.base import Plan, core_table, even_bounds
from perfkit.ascend.model.costs import FIXED, Term, VendorModel, hbm_term
from perfkit.core.built_in import BuiltIn, Examples, register_built_in
from perfkit.core.case import Case
from perfkit.core.registry import register
from perfkit.core.rules import Operator
from perfkit.core.variant import Variant


@dataclass(frozen=True, repr=False)
class Negate(Case):
    operators = (Operator("neg", ("x",), {}, lambda rules: None),)

    size: int

    def make_inputs(self, generator):
        return {"x": torch.randn(self.size, generator=generator)}

    def reference(self, x):
        return 0 - x

    @property
    def flops(self):
        return self.size

    @property
    def bytes(self):
        return 8 * self.size


def plan(case, variant, chip, arguments):
    cores = core_table(chip.vector_cores, units=np.diff(even_bounds(case.size, chip.vector_cores)))
    launch = {"block_dim": chip.vector_cores, "tiling_key": 0, "workspace_bytes": 0}
    return Plan(
        case=case,
        variant=variant,
        chip=chip,
        fields={},
        tiling={},
        cores=cores,
        work_column="units",
        **launch,
    )


MODEL = VendorModel(
    require_plannable=lambda case: None,
    plan=plan,
    terms=lambda plan, case: [Term(FIXED, "launch", "vector_launch_us", 1), hbm_term(plan, case.bytes)],
    sizes=lambda plan, case: {"size": case.size},
    settings=(),
    uses_cube_cores=False,
)
EXAMPLES = Examples(
    smallest={"torch": [Negate(1)]},
    checked=[Negate(5), Negate(300)],
    other_tilings=[Variant("vendor", label="again")],
    timed=[(Negate(4096), "reference")],
)


def read_launch(launch):
    return Negate(launch.input_shapes[0][0]), []


def register_operator():
    register(Negate, "vendor", lambda x: torch.neg(x))
    register_built_in(
        BuiltIn(case_type=Negate, vendor_model=MODEL, read_launch=read_launch, examples=EXAMPLES)
    )
