"""Commands that read, measure and report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import perfkit as pk
from perfkit.cli.arguments import (
    parse_cases,
    parse_space,
    parse_tags,
    parse_variant,
    run_script,
    variant_advice,
)
from perfkit.cli.setting_up import Device
from perfkit.cli.terminal import as_text, show
from perfkit.errors import Refused

Cases = Annotated[
    str, Argument(help="A workload file (CSV or .xlsx), or one case: 'Name(field=value, ...)'.")
]
Variants = Annotated[
    list[str] | None,
    Option(
        "--variant",
        "-v",
        help="A registered name or a function of --kernels, with any fields: 'blocked(rows=16)'. "
        "Repeat it. Unset, all registered variants.",
    ),
]
Only = Annotated[str, Option(help="Keep the cases whose text, such as their name or class, contains this.")]
Cache = Annotated[str, Option(help="cold or warm.")]
Store = Annotated[Path | None, Option(help="A file for the results. The same command resumes from it.")]
Baseline = Annotated[
    str | None, Option(help="The label of the variant to compare with. Unset, vendor or reference.")
]
Kernels = Annotated[
    Path | None, Option(help="A Python script with your operators and kernels. Its functions are variants.")
]
Tolerance = Annotated[float | None, Option(help="The largest scaled error that the result check allows.")]
Tag = Annotated[list[str] | None, Option(help="A note for each row, such as commit=a1b2c3d. Repeat it.")]
Reuse = Annotated[bool, Option("--reuse", help="Also take your own kernels' rows from a finished run.")]
Timeout = Annotated[
    float | None,
    Option(help="A variant that gives no answer for this long fails. Compiling in a call counts."),
]
BuildTimeout = Annotated[float, Option(help="The time limit of each build, for a kernel that has a builder.")]
BuildWorkers = Annotated[int | None, Option(help="How many builds run at once. Unset, one for each core.")]


def read(
    path: Annotated[Path, Argument(help="A profiler's file, or any folder above it.")],
    top: Annotated[int, Option(min=1, help="How many rows and findings to show.")] = 10,
    baseline: Annotated[Path | None, Option(help="Another profile, to show what changed since.")] = None,
    cases: Annotated[
        Path | None, Option(help="A new workload file, for the launches of built-in operators.")
    ] = None,
    kv_len: Annotated[int | None, Option(min=1, help="The real key length, which a profile lacks.")] = None,
    q_len: Annotated[int | None, Option(min=1, help="The real query length of each request.")] = None,
    soc: Annotated[str | None, Option(help="The chip, if the profile's counters do not show it.")] = None,
) -> None:
    """Say where a profile's time goes, what is most worth doing, and what limits its kernels."""
    profile = pk.read_profile(path)
    show(pk.findings.worth_doing(profile, soc, kv_len, q_len))
    columns = ["capture", "op", "input_shapes", "calls", "total_us", "median_us", "share", "share_of_us"]
    show(f"\n{profile}", as_text(profile.summary().head(top), columns), pk.findings.diagnosis(profile, top))
    if baseline:
        changes = profile.compare(pk.read_profile(baseline)).head(top)
        columns = ["op", "input_shapes", "status", "baseline_total_us", "total_us", "change_us", "ratio"]
        show("\nAgainst the baseline:", as_text(changes, columns))
    if cases:
        if not (launched := profile.cases(kv_len, q_len)):
            raise Refused(
                "read", f"{path} has no launch of a built-in operator, so there are no cases to write"
            )
        pk.write_cases(launched, cases)
        show(f"\nWrote {len(launched)} case(s). Next: perfkit sweep {cases} --store run.jsonl")


def check(
    cases: Cases,
    variant: Variants = None,
    device: Annotated[str | None, Option(help="As for sweep, or interpreter for Triton kernels.")] = None,
    only: Only = "",
    soc: Annotated[str | None, Option(help="The chip whose contract and tiling apply.")] = None,
    kernels: Kernels = None,
    tolerance: Tolerance = None,
) -> None:
    """Check variants' results without timing them. Exits with 1 if one is wrong or fails, or none passes."""
    script = run_script(kernels, "check")
    case_list = parse_cases(cases, only, "check")
    variants = [parse_variant(text, case_list, script, "check") for text in variant or ()]
    results = pk.check(case_list, variants or None, device, soc=soc, tolerance=tolerance)
    show(as_text(results, ["case", "variant", "status"]), pk.findings.status(results))
    states = set(results["status"])
    raise Exit(0 if "ok" in states and not states & {"wrong", "failed"} else 1)


def sweep(
    cases: Cases,
    variant: Variants = None,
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
    timeout_s: Timeout = None,
    build_timeout_s: BuildTimeout = 3600,
    build_workers: BuildWorkers = None,
) -> None:
    """Check and time variants on a workload. Exits with 1 if one is wrong or fails, or none is timed."""
    from perfkit.stats.codes import why_withheld

    script = run_script(kernels, "sweep")
    case_list = parse_cases(cases, only, "sweep")
    variants = [parse_variant(text, case_list, script, "sweep") for text in variant or ()]
    results = pk.sweep(
        case_list,
        variants or None,
        device,
        cache,
        counters or None,
        store,
        effort=pk.Effort(budget_s=budget_s, timeout_s=timeout_s),
        tolerance=tolerance,
        tags=parse_tags(tag, "sweep"),
        reuse=reuse,
        build_timeout_s=build_timeout_s,
        build_workers=build_workers,
    )
    compared = pk.compare(results, baseline)
    verdicts = compared["verdict"].mask(compared["variant"] == compared["baseline"], "baseline")
    compared = compared.assign(verdict=verdicts.where(compared["status"] == "ok"))
    for case, rows in compared.groupby("case", sort=False):
        columns = ["variant", "status", "time_us", "speedup", "speedup_lo", "speedup_hi", "verdict"]
        if (rows["end_to_end_us"] > rows["time_us"]).any():
            columns.append("end_to_end_us")
        show(f"{case}\n{as_text(rows, columns)}\n")
    show(pk.findings.status(results), *why_withheld(compared))
    if (results["reason_code"] == "too_slow").any():
        show("For the calls that are too slow here, raise --budget-s, or use smaller cases.")
    if not variants and set(results["variant"]) == {"reference"}:
        show(variant_advice(case_list, script))
    states = set(results["status"])
    raise Exit(0 if "ok" in states and not states & {"wrong", "failed"} else 1)


def tune(
    cases: Cases,
    variant: Annotated[
        str,
        Argument(
            help="A registered name or a function of --kernels. Fields that it sets stay: 'name(rows=8)'."
        ),
    ],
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
    timeout_s: Timeout = None,
    build_timeout_s: BuildTimeout = 3600,
    build_workers: BuildWorkers = None,
    max_builds: Annotated[int, Option(help="The most tilings to try of a kernel that has a builder.")] = 64,
    space: Annotated[
        list[str] | None, Option(help="A field's values to try, such as rows=16,64,256. Repeat it.")
    ] = None,
) -> None:
    """Find the tiling that is best across the cases."""
    from perfkit.tuner.tuning import path_to_save

    script = run_script(kernels, "tune")
    case_list = parse_cases(cases, only, "tune")
    path = path_to_save(save) if save else None
    tuning = pk.tune(
        case_list,
        parse_variant(variant, case_list, script, "tune"),
        device,
        store,
        space=parse_space(space),
        budget_s=budget_s,
        call_limit_s=call_limit_s,
        timeout_s=timeout_s,
        max_builds=max_builds,
        cache=cache,
        tolerance=tolerance,
        tags=parse_tags(tag, "tune"),
        reuse=reuse,
        build_timeout_s=build_timeout_s,
        build_workers=build_workers,
    )
    show(tuning)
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
