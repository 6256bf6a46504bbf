"""`Variant("vendor", cores=n)`, on the stand-in board. tests/doubles/bind_torch_npu.py has the real wheel."""

from unittest import mock

import pytest
import torch

import perfkit as pk
from perfkit.ascend.tools import child, msprof
from perfkit.checkup import selftest
from perfkit.core.registry import find_kernel
from perfkit.devices import find_device
from perfkit.errors import Unavailable
from perfkit.kernels.core_limit import CoreLimit, VectorCoreLimit
from perfkit.tuner.space import core_limit_space

A2, A5 = "Ascend910B4", "Ascend950PR_9589"
POLAR = pk.Polar((64, 8), (8,))
SIZES = {"kv_len": 16, "topk": 2048, "heads": 64}
INDEXER, ATTENTION = pk.Indexer(**SIZES), pk.SparseAttention(**SIZES)
PAIRED = pk.SparseAttention(**SIZES | {"heads": 128})
FIVE = [
    POLAR,
    *(kind(**SIZES, quant=quant) for kind in (pk.Indexer, pk.SparseAttention) for quant in (None, "fp8")),
]
EIGHT = pk.Variant("vendor", cores=8)


def call(case, cores):
    return getattr(pk.ops, case.op)(**case.inputs("npu"), variant=pk.Variant("vendor", cores=cores))


def sweep(cases, variants, **options):
    effort = pk.Effort(max_rounds=1)
    return pk.sweep(
        cases, variants, "npu", cache="warm", effort=effort, isolate=False, progress=False, **options
    )


def test_each_operator_launches_the_blocks_of_its_plan(board):
    def blocks():
        with pk.profile("npu") as capture:
            for cores in (10, None):
                for case in FIVE:
                    call(case, cores)
        types = [case.operator.kernel_type for case in FIVE]
        return capture.kernels[capture.kernels["type"].isin(types)]["block_dim"].tolist()

    planned = [
        pk.plan(case, pk.Variant("vendor", cores=n), A5).block_dim for n in (10, None) for case in FIVE
    ]
    assert board.run(blocks) == planned == [10] * 5 + [64, 32, 32, 32, 32]


@pytest.mark.parametrize("timer", ["kernel", "event", "graph"])
def test_a_sweep_times_the_limited_call_and_leaves_the_others_alone(board, timer):
    board.set(noise=0, kernel_us={"npu_lightning_indexer": 100, "npu_sparse_flash_attention": 200})
    rows = board.run(sweep, pk.Pipeline(**SIZES), [EIGHT, "vendor"], timer=timer)
    assert rows["time_us"].tolist() == pytest.approx([600, 300], abs=1)
    assert rows["tiling"].tolist() == [{"cores": 8}, {}]
    assert ["not checked" in reason for reason in rows["reason"]] == [timer != "kernel", False]


@pytest.mark.parametrize("options", [{}, {"timer": "graph", "counters": "pipe"}])
def test_a_row_whose_limit_had_no_effect_is_not_ok(board, options):
    board.set(ignoring_limits=["npu_lightning_indexer"], kernel_us={"polar": 300})
    rows = board.run(sweep, [POLAR, pk.Pipeline(**SIZES)], EIGHT, **options)
    assert rows["status"].tolist() == ["ok", "skipped"]
    assert rows["reason"][0] == ""
    assert "LightningIndexer ran 32 blocks, and cores=8 allows 8" in rows["reason"][1]


@pytest.mark.parametrize(
    ("limit", "core", "most"),
    [(CoreLimit, "MIX_AIC", 8), (CoreLimit, "AI_VECTOR_CORE", 16), (VectorCoreLimit, "MIX_AIV", 8)],
)
def test_blocks_are_compared_with_their_own_kind_of_core(limit, core, most):
    within, over, copy = ({"name": "A", "core": core, "block_dim": count} for count in (most, most + 1, None))
    assert not limit(8).why_exceeded([copy, within])
    assert limit(8).why_exceeded([within, over])


@pytest.mark.parametrize("own", [{}, {"cube_core_num": 4, "vector_core_num": 8}])
def test_the_callers_limit_is_restored_after_an_error(board, own):
    def limits_afterwards():
        from torch_npu.timeline import board

        stream = torch.npu.current_stream()
        with mock.patch.dict(board.stream_limits, {stream.stream_id: dict(own)}, clear=True):
            with mock.patch("torch.polar", side_effect=KeyError), pytest.raises(KeyError):
                call(POLAR, 10)
            return board.stream_limits.get(stream.stream_id, {})

    assert board.run(limits_afterwards) == own


@pytest.mark.parametrize(
    ("chip", "case", "cores", "words"),
    [
        (A5, POLAR, 65, "1 to 64, in vector cores"),
        (A2, INDEXER, 21, "1 to 20, in cube cores of Ascend910B4"),
        (A5, PAIRED, 7, "2 to 32 in steps of 2"),
        (A5, INDEXER, 0, "expected 1 to"),
    ],
)
def test_a_count_that_the_chip_cannot_take_is_refused(board, chip, case, cores, words):
    board.set(chip=chip)
    with pytest.raises(pk.ContractError, match=f"invalid cores.*{words}"):
        board.run(call, case, cores)


def test_an_old_torch_npu_refuses_only_the_limit(board):
    def without_the_function():
        with mock.patch.dict(vars(torch.npu)):
            del torch.npu.set_stream_limit
            call(POLAR, None)
            with pytest.raises(Unavailable, match="has no set_stream_limit"):
                call(POLAR, 8)

    board.run(without_the_function)


def test_a_cpu_refuses_the_limit():
    with pytest.raises(Unavailable, match=r"cores \(8\).*only on npu"):
        pk.ops.polar(**POLAR.inputs(), variant=EIGHT)
    (row,) = pk.sweep(POLAR, EIGHT, "cpu", isolate=False, progress=False).itertuples()
    assert (row.status, "only on npu" in row.reason) == ("skipped", True)


@pytest.mark.parametrize(
    ("cases", "chip", "counts"),
    [
        ([POLAR], A2, range(1, 41)),
        ([ATTENTION], A5, range(1, 33)),
        ([PAIRED], A2, range(1, 21)),
        ([ATTENTION, PAIRED], A5, range(2, 33, 2)),
        ([pk.Pipeline(kv_len=16)], A5, range(2, 33, 2)),
    ],
)
def test_the_space_has_the_valid_counts(cases, chip, counts):
    kernel = find_kernel(cases[0], "vendor", "npu", "tune")
    assert core_limit_space(kernel, pk.Variant("vendor"), cases, chip).axes == {"cores": list(counts)}


def test_a_tuning_searches_the_valid_counts(board):
    board.set(noise=0, chip=A2)
    options = {"budget_s": 1, "cache": "warm", "timer": "event", "isolate": False, "progress": False}
    tuning = board.run(pk.tune, pk.Indexer(kv_len=16, heads=8, topk=8), "vendor", "npu", **options)
    assert (tuning.size, tuning.best, set(tuning.tilings["status"])) == (20, pk.Variant("vendor"), {"ok"})


def test_profile_kernel_runs_under_the_limit_and_checks_it(board, tmp_path):
    def collect(options, argv, job, *_):
        (tmp_path / child.JOB_FILE).write_bytes(job.pickled)
        return pk.profile("npu").run(lambda: child.run(tmp_path))

    def blocks():
        with mock.patch.object(msprof, "_collect", collect):
            return pk.profile_kernel(POLAR, EIGHT).kernels["block_dim"].dropna().tolist()

    assert board.run(blocks) == [8]
    board.set(ignoring_limits=["polar"])
    with pytest.raises(pk.CaptureError, match="ran 64 blocks"):
        board.run(blocks)


def test_the_selftest_reports_an_operator_that_ignores_the_limit(board):
    def check():
        with mock.patch.object(selftest, "sweep", lambda cases, variant, *_, **__: sweep(cases, variant)):
            return next(selftest._core_limit(find_device("npu"), [POLAR, pk.Polar(9, 9), INDEXER]))

    board.set(ignoring_limits=["polar"])
    result = board.run(check)
    assert (result.state, result.detail[:12]) == ("skipped", "1 of 2 right")
