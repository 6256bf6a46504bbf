"""The pipeline's plan, which is those of its two stages. Its predicted time is the sum of theirs."""

from dataclasses import asdict, dataclass

from perfkit.ascend.model.base import CORE_COUNTS, Plan, core_table, overridden
from perfkit.ascend.model.costs import VendorModel
from perfkit.ascend.model.plan import plan
from perfkit.chips import Chip
from perfkit.core.rules import Arguments
from perfkit.core.tiling import knob
from perfkit.core.variant import Variant
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.batch.plan import require_plannable
from perfkit.operators.compressed_attention.case import FLOPS_PER_HEAD_AND_KEY
from perfkit.operators.indexer.contract import HEAD_DIM
from perfkit.operators.pipeline.case import Pipeline


@dataclass(frozen=True)
class PipelineTiling:
    cores: int = knob(CORE_COUNTS)


def plan_pipeline(case: Pipeline, variant: Variant, chip: Chip, arguments: Arguments) -> Plan:
    default = PipelineTiling(chip.cube_cores)
    tiling = overridden(default, variant, case.op, chip, chip.cube_cores)
    indexer, attention = plan(case.indexer, variant, chip), plan(case.attention, variant, chip)
    flops = indexer.cores["pairs"] * case.index_heads * 2 * HEAD_DIM
    if isinstance(attention.case, SparseAttention):
        flops += attention.cores["keys"] * attention.cores["heads"] * attention.case.flops_per_head_and_key
    else:
        flops += attention.cores["scores"] * FLOPS_PER_HEAD_AND_KEY
    units = indexer.cores["units"] + attention.cores["units"]
    return Plan(
        case=case,
        variant=variant,
        chip=chip,
        stages=(indexer, attention),
        is_assumed=indexer.is_assumed or attention.is_assumed,
        block_dim=tiling.cores,
        tiling_key=None,
        # The second kernel can use the first one's workspace.
        workspace_bytes=max(indexer.workspace_bytes, attention.workspace_bytes),
        fields=asdict(tiling),
        tiling=asdict(tiling),
        vendors_tiling=default,
        cores=core_table(chip.cube_cores, units=units.to_numpy(), flops=flops.to_numpy()),
        work_column="flops",
        notes=tuple(dict.fromkeys(indexer.notes + attention.notes)),
    )


MODEL = VendorModel(
    require_plannable=require_plannable,
    plan=plan_pipeline,
    is_chain=True,
    terms=lambda plan, case: [],
    sizes=lambda plan, case: {},
    settings=(),
    uses_cube_cores=True,
    aliased_inputs=("value",),
)
