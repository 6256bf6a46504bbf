"""A profile's findings: each kernel's limit, and the time lost around and between kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from perfkit.profiles.columns import COMMUNICATION
from perfkit.profiles.limits import limit_of
from perfkit.profiles.op_tables import slowest_cores
from perfkit.profiles.summary import launches, summarise

COLUMNS = [
    "capture",
    "device",
    "op",
    "input_shapes",
    "calls",
    "total_us",
    "share",
    "limit",
    "evidence",
    "advice",
    "origin",
]
# Conversions matter from this share of the kernel they serve, and gaps from this share of the capture.
CONVERSION_SHARE = 0.05
GAP_SHARE = 0.2
# A longer gap is the program doing something else, and no cost of launching.
PAUSE_US = 1e6

_CONVERSIONS = ("Cast", "Transpose", "TransposeD", "TransData", "aten::to", "aten::contiguous")
# With no types, a name ends in its type, as in aclnnInplaceCopy_CastAiCore_Cast and trans_Cast_10.
_CONVERSION_NAME = r"(?:.*_)?(?:Cast|TransposeD?|TransData)_?\d*"
_KERNEL_KEYS = ["capture", "device", "op"]
_DEVICE_KEYS = ["capture", "device", "origin"]

Finding = dict[str, Any]


def diagnose(kernels: pd.DataFrame, cores: pd.DataFrame, instructions: pd.DataFrame) -> pd.DataFrame:
    work = launches(kernels)
    findings = [*_limits(kernels, cores), *_conversions(work), *_gaps(work), *_simulated(instructions)]
    if not findings:
        evidence = f"the capture holds {len(kernels)} placeholder task(s) and no kernel"
        advice = "Check that the profiled code ran on the device, and inside the captured range."
        findings = [{"limit": "no kernel ran", "evidence": evidence, "advice": advice, "origin": "profile"}]
    table = pd.DataFrame(findings, columns=COLUMNS).astype(
        {"calls": "Int64", "total_us": float, "share": float}
    )
    return table.sort_values("total_us", ascending=False, kind="stable", ignore_index=True)


def kernel_rows(kernels: pd.DataFrame, cores: pd.DataFrame) -> pd.DataFrame:
    """The summary, with a row too for each launch of which there are only per-core tables."""
    summary = summarise(kernels)
    listed = set(summary[_KERNEL_KEYS].itertuples(index=False, name=None))
    extra = [
        dict(zip(_KERNEL_KEYS, kernel, strict=True)) | {"origin": own["origin"].iloc[0], **slowest_cores(own)}
        for kernel, own in _slowest_launches(cores).items()
        if kernel not in listed
    ]
    return pd.DataFrame([*summary.to_dict("records"), *extra]) if extra else summary


def _slowest_launches(cores: pd.DataFrame) -> dict[tuple[str, ...], pd.DataFrame]:
    """The per-core rows of each kernel's slowest launch."""
    if cores.empty:
        return {}
    kernels = cores.assign(op=cores["name"].fillna("unnamed kernel")).groupby(_KERNEL_KEYS)
    return {
        kernel: own[own["launch"] == own.loc[own["time_us"].fillna(0).idxmax(), "launch"]]
        for kernel, own in kernels
    }


def _limits(kernels: pd.DataFrame, cores: pd.DataFrame) -> Iterator[Finding]:
    cores_of = _slowest_launches(cores)
    for row in kernel_rows(kernels, cores).to_dict("records"):
        yield row | limit_of(row, cores_of.get(tuple(row[key] for key in _KERNEL_KEYS)))._asdict()


def _conversions(work: pd.DataFrame) -> Iterator[Finding]:
    """Each cast or transpose is charged to the longer of the other kernels just before and after it."""
    work = work[~work["core"].isin([COMMUNICATION])].dropna(subset="start_ns").sort_values("start_ns")
    names = pd.Series(work["op"].dropna().unique(), dtype="string")
    converts = work["op"].isin(names[names.isin(_CONVERSIONS) | names.str.fullmatch(_CONVERSION_NAME)])
    main = work[["op", "duration_us"]].mask(converts, axis=0)
    streams = main.groupby([work["capture"], work["device"], work["stream"]], dropna=False)
    before, after = streams.ffill(), streams.bfill()
    served = after["op"].where(
        after["duration_us"].fillna(0) >= before["duration_us"].fillna(0), before["op"]
    )
    totals_us = work.groupby([*_DEVICE_KEYS, "op"])["duration_us"].sum()
    for (*place, op), own in work[converts].groupby([*_DEVICE_KEYS, served[converts].rename("served")]):
        spent_us, main_us = own["duration_us"].sum(), totals_us[(*place, op)]
        if spent_us >= CONVERSION_SHARE * main_us:
            kinds = ", ".join(own["op"].value_counts().index[:3])
            yield dict(zip(_DEVICE_KEYS, place, strict=True)) | {
                "op": op,
                "calls": len(own),
                "total_us": spent_us,
                "share": spent_us / totals_us[tuple(place)].sum(),
                "limit": "casts and transposes",
                "evidence": f"{kinds} next to it take {spent_us:,.1f} µs, against its own {main_us:,.1f} µs",
                "advice": "Keep its tensors in the dtype and layout that it takes, or convert them once.",
            }


def _gaps(work: pd.DataFrame) -> Iterator[Finding]:
    """Time in which no stream of a device runs anything."""
    tasks = work[[*_DEVICE_KEYS, "name", "start_ns", "duration_us"]].dropna(
        subset=["start_ns", "duration_us"]
    )
    for place, own in tasks.sort_values("start_ns").groupby(_DEVICE_KEYS):
        starts_us = (own["start_ns"] - own["start_ns"].iloc[0]).to_numpy(float) / 1e3
        busy_until_us = np.maximum.accumulate(starts_us + own["duration_us"].to_numpy())
        gaps_us = (starts_us[1:] - busy_until_us[:-1]).clip(min=0)
        span_us = busy_until_us[-1] - gaps_us[gaps_us > PAUSE_US].sum()
        gaps_us[gaps_us > PAUSE_US] = 0
        if gaps_us.sum() > GAP_SHARE * span_us:
            evidence = (
                f"nothing runs for {gaps_us.sum() / span_us:.0%} of {span_us:,.0f} µs; the longest gap is "
                f"{gaps_us.max():,.1f} µs, before {own['name'].iloc[gaps_us.argmax() + 1]}"
            )
            yield dict(zip(_DEVICE_KEYS, place, strict=True)) | {
                "calls": np.count_nonzero(gaps_us),
                "total_us": gaps_us.sum(),
                "limit": "launch gaps",
                "evidence": evidence,
                "advice": "The host is behind: remove synchronisations, fuse operators, or use graph mode.",
            }


def _simulated(instructions: pd.DataFrame) -> Iterator[Finding]:
    for capture, own in instructions.groupby("capture") if len(instructions) else ():
        core = own.groupby("core")["cycles"].sum().idxmax()
        cycles = own[own["core"] == core].groupby("pipe")["cycles"].sum().sort_values(ascending=False)
        shares = ", ".join(f"{pipe} {count / cycles.sum():.0%}" for pipe, count in cycles.head(3).items())
        yield {
            "capture": capture,
            "limit": "unknown",
            "evidence": f"simulated instruction cycles on the busiest core, {core}: {shares}",
            "advice": "Cycles overlap and include waiting, so they name no limit. Run msprof op on a device.",
            "origin": "simulated",
        }
