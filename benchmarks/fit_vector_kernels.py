"""Fit polar's constants for a 950 to published timings of simple vector kernels, and report the errors.

python -m benchmarks.fit_vector_kernels

The exit status is 1 if the constants in perfkit/ascend/model/costs.py differ from this fit.
"""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

import perfkit as pk
from perfkit.ascend.model.costs import FIXED, PIPES, Term, priors_of
from perfkit.operators.polar.costs import launch_terms, memory_terms, thread_terms

TIMINGS = Path(__file__).parents[1] / "data/published/vector_kernels.csv"
CHIP = pk.chip("Ascend950PR_9589")
# Round first guesses, which may be wrong by START_FACTOR. A fit without the only kernel that has some cost
# uses the guess for it.
SHIPPED = {
    "vector_launch_us": 2.0,
    "block_launch_us": 0.01,
    "vector_hbm_slowdown": 1.0,
    "l2_us_per_mb": 0.2,
    "thread_wait_cycles": 300.0,
    "thread_access_cycles": 0.1,
    "thread_trig_cycles": 0.25,
}
# These kernels also need some constants that polar's model does not take from this fit as they are.
START = SHIPPED | {
    "division_32_cycles": 0.2,
    "ub_access_cycles": 0.2,
    "first_access_us": 0.5,
    "exposed": 0.25,
}
START_FACTOR = 3.0
NAMES = list(START)
# The expected log error of one kernel. It weighs the timings against the first guesses.
NOISE = 0.1
# Assumed: one axis of polar's 64-bit offsets, as a multiple of a 32-bit division. Nobody has timed one.
DIVISIONS_PER_AXIS = 4


def terms_of(row: Any) -> list[Term]:
    """Return the costs of one timed kernel. They are polar's own terms, wherever polar has that cost."""
    elements = math.ceil(row.elements / row.blocks)
    cycle_each_us = elements / CHIP.clock_mhz
    divisions = Term("vector", "divisions", "division_32_cycles", row.divisions * cycle_each_us)
    if row.style == "simt_ub":
        return [divisions, Term("vector", "loads and stores", "ub_access_cycles", cycle_each_us)]
    terms = [*launch_terms(row.blocks), *memory_terms(CHIP, row.read_bytes, row.written_bytes)]
    if not elements:
        # `vector_launch_us` includes the first access to memory, which an empty kernel does not make.
        terms.append(Term(FIXED, "no first access", "first_access_us", -1))
    if row.style == "simt":
        terms += [divisions, *thread_terms(CHIP, elements, row.threads, row.accesses, row.trig)]
    return terms


class Kernels:
    """The published timings, and fits to them. Each kernel has the same weight, however many rows it has."""

    def __init__(self) -> None:
        self.rows = pd.read_csv(TIMINGS)
        self.weights = self.rows.groupby("kernel")["kernel"].transform("size").to_numpy() ** -0.5
        self.unit_times_us = np.zeros((len(self.rows), 1 + len(PIPES), len(NAMES)))
        for index, row in enumerate(self.rows.itertuples()):
            for term in terms_of(row):
                self.unit_times_us[index, (FIXED, *PIPES).index(term.pipe), NAMES.index(term.constant)] += (
                    term.us
                )

    def log_errors(self, log_constants: np.ndarray) -> np.ndarray:
        constants = np.exp(log_constants)
        busy_us = self.unit_times_us @ constants
        fixed_us, pipes_us = busy_us[:, 0], busy_us[:, 1:]
        longest_us = pipes_us.max(1)
        times_us = fixed_us + longest_us + constants[NAMES.index("exposed")] * (pipes_us.sum(1) - longest_us)
        return np.log(times_us / self.rows["time_us"].to_numpy())

    def fit(self, without: str = "", noise: float = NOISE) -> Any:
        """Return SciPy's solution, in logarithms, for all kernels except one."""
        weights = np.where(self.rows["kernel"] == without, 0, self.weights / noise)
        start = np.log(list(START.values()))
        return least_squares(
            lambda logs: np.append(weights * self.log_errors(logs), (logs - start) / math.log(START_FACTOR)),
            start,
        )

    def left_out(self) -> pd.DataFrame:
        """Return the rows, each with the error of its prediction from a fit without its whole kernel."""
        log_errors = np.zeros(len(self.rows))
        for kernel, indices in self.rows.groupby("kernel").indices.items():
            log_errors[indices] = self.log_errors(self.fit(without=str(kernel)).x)[indices]
        return self.rows.assign(error=np.expm1(log_errors))

    def constants(self, left_out: pd.DataFrame) -> pd.DataFrame:
        """Return each constant's value, and the factor that is one standard deviation of it in a new kernel.

        The factor has two parts: how loosely the timings set the constant, and how far a kernel is from a fit
        that has not seen it. Polar is such a kernel.
        """
        spread = math.sqrt((np.log1p(left_out["error"]) ** 2).groupby(left_out["kernel"]).mean().mean())
        jacobian = self.fit(noise=spread).jac
        looseness = np.sqrt(np.diag(np.linalg.inv(jacobian.T @ jacobian)))
        factors = np.exp(np.hypot(looseness, spread))
        return pd.DataFrame({"value": np.exp(self.fit().x), "factor": factors}, index=NAMES)


def differences(constants: pd.DataFrame) -> list[str]:
    """Return a line for each figure of perfkit's priors that is more than 1% from the fit."""
    priors = priors_of(CHIP.family)
    fitted = {(name, field): constants[field][name] for name in SHIPPED for field in ("value", "factor")}
    division_cycles = constants["value"]["division_32_cycles"]
    fitted["thread_cycles", "value"] = DIVISIONS_PER_AXIS * division_cycles
    fitted["thread_cycles", "least"] = division_cycles
    return [
        f"The {field} of {name} should be {figure:.3g}"
        for (name, field), figure in fitted.items()
        if not math.isclose(getattr(priors[name], field), figure, rel_tol=0.01)
    ]


def main() -> int:
    kernels = Kernels()
    left_out = kernels.left_out()
    constants = kernels.constants(left_out)
    print(f"Constants\n{constants.to_string(float_format='{:.3g}'.format)}")
    by_kernel = left_out.groupby("kernel", sort=False)["error"].agg(["size", "median", "min", "max"])
    print(f"\nErrors of each kernel, left out\n{by_kernel.to_string(float_format='{:+.0%}'.format)}")
    errors = left_out["error"].abs()
    summary = {"rows": errors, "kernels": errors.groupby(left_out["kernel"]).mean()}
    summary |= {f"{style} rows": rows for style, rows in errors.groupby(left_out["style"])}
    for name, values in summary.items():
        print(
            f"{len(values)} {name}: median {values.median():.0%}, 90th percentile {values.quantile(0.9):.0%}"
        )
    wrong = differences(constants)
    print("", *wrong or ["perfkit ships these constants."], sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
