"""Commands that read, measure and report."""

import runpy
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import perfkit as pk
from perfkit.cli.setting_up import Device
from perfkit.cli.terminal import as_text, show
from perfkit.errors import ContractError
from perfkit.files import checked_path

Cases = Annotated[str, Argument(help="A workload CSV, or one case such as 'Indexer(kv_len=8192)'.")]
Only = Annotated[str, Option(help="Keep the cases whose text, such as their name or class, contains this.")]
Cache = Annotated[str, Option(help="cold or warm.")]
Store = Annotated[Path | None, Option(help="A file for the results. The same command resumes from it.")]
Baseline = Annotated[
    str | None, Option(help="The label that speed-ups are over. Unset, vendor or reference.")
]
Kernels = Annotated[Path | None, Option(help="A script that calls pk.register.")]
Tolerance = Annotated[float | None, Option(help="The largest scaled error that the result check allows.")]
Tag = Annotated[list[str] | None, Option(help="A note for each row, such as commit=a1b2c3d. Repeat it.")]
Reuse = Annotated[bool, Option("--reuse", help="Also take your own kernels' rows from a finished run.")]


def read(
    path: Annotated[Path, Argument(help="A profiler's file, or any folder above it.")],
    top: Annotated[int, Option(min=1, help="How many rows and findings to show.")] = 10,
    baseline: Annotated[Path | None, Option(help="Another profile, to show what changed since.")] = None,
    cases: Annotated[Path | None, Option(help="A new workload CSV for the operators' launches.")] = None,
    kv_len: Annotated[int | None, Option(min=1, help="The real key length, which a profile lacks.")] = None,
    q_len: Annotated[int | None, Option(min=1, help="The real query length of each request.")] = None,
) -> None:
    """Summarise a profile, and say what limits its kernels."""
    profile = pk.read_profile(path)
    columns = ["capture", "op", "input_shapes", "calls", "total_us", "median_us", "share"]
    show(profile, as_text(profile.summary().head(top), columns), pk.findings.diagnosis(profile, top))
    if baseline:
        changes = profile.compare(pk.read_profile(baseline)).head(top)
        columns = ["op", "input_shapes", "status", "baseline_total_us", "total_us", "change_us", "ratio"]
        show("\nAgainst the baseline:", as_text(changes, columns))
    if cases:
        if not (found := profile.cases(kv_len, q_len)):
            reason = "expected launches of polar, an indexer or sparse attention to make cases from"
            raise ContractError("read", "path", str(path), reason)
        pk.write_cases(found, cases)
        show(f"\nWrote {len(found)} case(s). Next: perfkit sweep {cases} --store run.jsonl")


def sweep(
    cases: Cases,
    variant: Annotated[
        list[str] | None, Option("--variant", "-v", help="Such as 'simd(tile=256)'. Repeat it; unset, all.")
    ] = None,
    device: Device = None,
    store: Store = None,
    only: Only = "",
    cache: Cache = "cold",
    counters: Annotated[list[str] | None, Option(help="A counter group, such as pipe. Repeat it.")] = None,
    budget_s: Annotated[float, Option(help="Sampling time for each case and variant.")] = 5,
    baseline: Baseline = None,
    kernels: Kernels = None,
    tolerance: Tolerance = None,
    tag: Tag = None,
    reuse: Reuse = False,
) -> None:
    """Check and time variants on a workload. Exits with 1 if one is wrong or fails, or none is timed."""
    from perfkit.stats.codes import why_withheld

    chosen = [_variant(text, "sweep") for text in variant] if variant else None
    listed, effort = _cases(cases, only, kernels, "sweep"), pk.Effort(budget_s=budget_s)
    how: dict[str, Any] = {
        "effort": effort,
        "tolerance": tolerance,
        "tags": _tags(tag, "sweep"),
        "reuse": reuse,
    }
    results = pk.sweep(listed, chosen, device, cache, counters or None, store, **how)
    compared = pk.compare(results, baseline)
    verdicts = compared["verdict"].mask(compared["variant"] == compared["baseline"], "baseline")
    compared = compared.assign(verdict=verdicts.where(compared["status"] == "ok"))
    for case, rows in compared.groupby("case", sort=False):
        columns = ["variant", "status", "time_us", "speedup", "speedup_lo", "speedup_hi", "verdict"]
        show(f"{case}\n{as_text(rows, columns)}\n")
    show(pk.findings.status(results), *why_withheld(compared))
    if (results["reason_code"] == "too_slow").any():
        show("For the calls that are too slow here, raise --budget-s, or shorten q_len in the workload.")
    states = set(results["status"])
    raise Exit(0 if "ok" in states and not states & {"wrong", "failed"} else 1)


def tune(
    cases: Cases,
    variant: Annotated[str, Argument(help="Such as simd. Fields that it sets stay: 'simd(cores=1)'.")],
    device: Device = None,
    store: Store = None,
    only: Only = "",
    cache: Cache = "cold",
    budget_s: Annotated[float, Option(help="Time for the whole search.")] = 30,
    call_limit_s: Annotated[float, Option(help="Skip a tiling whose one call takes longer.")] = 5,
    save: Annotated[Path | None, Option(help="A JSON file for the tuning, which `report` takes.")] = None,
    kernels: Kernels = None,
    tolerance: Tolerance = None,
    tag: Tag = None,
    reuse: Reuse = False,
) -> None:
    """Find the tiling that is best across the cases."""
    from perfkit.tuner.tuning import path_to_save

    listed, path = _cases(cases, only, kernels, "tune"), save and path_to_save(save)
    how: dict[str, Any] = {"budget_s": budget_s, "call_limit_s": call_limit_s, "cache": cache}
    how |= {"tolerance": tolerance, "tags": _tags(tag, "tune"), "reuse": reuse}
    show(tuning := pk.tune(listed, _variant(variant, "tune"), device, store, **how))
    if path:
        tuning.save(path)


def report(
    sources: Annotated[list[Path], Argument(help="Stores, saved tunings and profiles.")],
    output: Annotated[Path, Option("--output", "-o", help="An .html or .md file.")] = Path("report.html"),
    title: Annotated[str, Option(help="Its heading.")] = "Performance report",
    baseline: Baseline = None,
) -> None:
    """Write one report for a review."""
    pk.report(sources, output, title=title, baseline=baseline)
    show(f"Wrote {output}")


def _cases(text: str, only: str, kernels: Path | None, op: str) -> list[Any]:
    from perfkit.core.text import case_from_text

    if kernels:
        kernels = checked_path(kernels, op, "kernels")
        # As `python script.py` does, so that it can import its neighbours.
        sys.path.insert(0, str(kernels.resolve().parent))
        try:
            runpy.run_path(str(kernels))
        except Exception as error:
            reason = f"expected a script that runs, got {type(error).__name__}: {error}"
            raise ContractError(op, "kernels", str(kernels), reason) from error
    listed = [case_from_text(text, op)] if text.rstrip().endswith(")") else pk.read_cases(text)
    if not (kept := [case for case in listed if only.lower() in repr(case).lower()]):
        raise ContractError(op, "only", only, f"expected part of a case's text, such as {listed[0]!r}")
    return kept


def _tags(texts: list[str] | None, op: str) -> dict[str, str]:
    tags = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise ContractError(op, "tag", text, "expected NAME=VALUE, such as commit=a1b2c3d")
        tags[name] = value
    return tags


def _variant(text: str, op: str) -> Any:
    from perfkit.core.text import parse_call

    name, fields = parse_call(text, op, "variant", "simd(tile=256)")
    if "name" in fields:
        raise ContractError(op, "variant", text, "expected the name before the brackets")
    return pk.Variant(name, **fields)
