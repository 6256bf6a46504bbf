"""How many profiler exports a run on an NPU needs, and whether its verdicts hold.

`python -m benchmarks.exports [SECTION ...] [--trials N]`

It runs on the tests' stand-in board, which needs the folder `shared` beside the checkout. The counts are the
library's own. No time in it was measured on an NPU. The host computes every kernel, so the sections
`notebook` and `verdicts` take about a quarter of an hour each.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import closing, redirect_stdout
from functools import partial
from io import StringIO
from itertools import product
from pathlib import Path

import torch
from torch import Tensor
from tqdm import trange

import perfkit as pk
from tests.doubles.board import IS_SUPPORTED, ROOT, Board
from tests.doubles.board.notebooks import run_notebook

PROFILES = ROOT.parent / "shared/profiles"
CASE = pk.Polar((256, 64), (64,))
SLOW_US = 3e6
TUNING_S, EXPORT_S = 30, 4
TIMES_US = {"base": 40, "twin": 40, "slower": 42}
POLAR_US = 1
DRIFT = 0.03

sweep = partial(pk.sweep, device="npu", progress=False)


def taking(time_us: float, label: str, env: dict[str, str] | None = None) -> pk.Variant:
    """Return a variant that takes this long, if polar itself takes `POLAR_US`."""

    def kernel(abs: Tensor, angle: Tensor) -> Tensor:
        import torch_npu  # type: ignore[import-not-found]

        torch_npu.run_for(time_us - POLAR_US)
        return torch.polar(abs, angle)

    return pk.Variant(kernel, label=label, env=env)


def one_case(board: Board) -> None:
    for title, variants in {
        "a default case": None,
        f"beside a variant of {SLOW_US / 1e6:g} s": ["vendor", "simd", "simt", taking(SLOW_US, "slow")],
    }.items():
        board.reset()
        rows = board.run(sweep, CASE, variants)
        samples = ", ".join(f"{row.variant} {len(row.samples_us)}" for row in rows.itertuples())
        print(f"  {title}: {board.exports} exports (target: at most 2); samples: {samples}")


def notebook(board: Board) -> None:
    packages = {"simd_package": board.package("simd", 0.5), "simt_package": board.package("simt")}
    with redirect_stdout(StringIO()):
        tables, _ = board.run(run_notebook, "01_polar_simd_vs_simt", {"device": "npu", **packages})
    statuses = [*tables["everything"]["status"], *tables["measured"]["status"]]
    print(f"  notebook 01, quick, with both builds: {board.exports} exports (target: at most 60)")
    print(f"  {statuses.count('ok')} of {len(statuses)} rows were timed")


def tuning(board: Board) -> None:
    # This starts the fork server, which is not part of a tuning's budget.
    board.run(sweep, CASE, "simd", effort=pk.Effort(max_rounds=1))
    board.reset()
    board.set(export_s=EXPORT_S, counts_python=True)
    start_s = time.perf_counter()
    result = board.run(pk.tune, CASE, "simd", "npu", budget_s=TUNING_S, progress=False)
    print(f"  a tuning of {TUNING_S} s, with free compiling and exports of {EXPORT_S} s:")
    print(f"  {len(result.tilings) - 1} tilings of {result.size} tried (target: at least 150)")
    print(f"  {board.exports} exports, {time.perf_counter() - start_s:.1f} s of wall time; {result.outcome}")


def verdicts(board: Board, trials: int) -> None:
    print("  targets: at most 2% false verdicts for twins; 5% slower found, never the wrong direction")
    for workers, drift in product((1, 2), (0, DRIFT)):
        board.reset()
        board.set(kernel_us={"polar": POLAR_US}, drift=drift)
        other_env = {"SECOND_WORKER": "1"} if workers == 2 else None
        variants = [taking(us, name, None if name == "base" else other_env) for name, us in TIMES_US.items()]
        twin, slower = Counter[str](), Counter[str]()
        # One sweep for each trial, because cases that share a capture also share its drift.
        for trial in trange(trials, leave=False):
            table = pk.compare(board.run(sweep, CASE, variants, seed=trial), "base").set_index("variant")
            if set(table["status"]) != {"ok"}:
                raise RuntimeError(f"a row has no time: {set(table['reason'])}")
            twin[table["verdict"]["twin"]] += 1
            slower[table["verdict"]["slower"]] += 1
        print(
            f"  {workers} worker(s), {drift:.0%} drift: false verdicts {twin['faster'] + twin['slower']:>3}, "
            f"5% found {slower['slower']:>3}, called the same {slower['same']:>3}, "
            f"wrong direction {slower['faster']:>3}, of {trials}; {board.exports / trials:.1f} exports each"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Exports and verdicts on a stand-in NPU.")
    parser.add_argument("sections", nargs="*", help="any of case, notebook, tuning, verdicts; unset, all")
    parser.add_argument("--trials", type=int, default=100, help="for each line of the section `verdicts`")
    arguments = parser.parse_args()
    sections = {"case": one_case, "notebook": notebook, "tuning": tuning}
    sections["verdicts"] = partial(verdicts, trials=arguments.trials)
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"no section {', '.join(unknown)}")
    if not (IS_SUPPORTED and PROFILES.is_dir()):
        parser.error("the stand-in needs a recent torch, and the folder `shared` beside the checkout")
    print("These figures come from a stand-in board, and not from an NPU.")
    with tempfile.TemporaryDirectory() as folder, closing(Board(Path(folder), PROFILES, None)) as board:
        for section in arguments.sections or sections:
            print(section)
            board.reset()
            sections[section](board)


if __name__ == "__main__":
    main()
