"""A profile's findings: each kernel's limit, and the time lost around and between kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from perfkit.profiles.columns import counter_names
from perfkit.profiles.counters import impossible_counters
from perfkit.profiles.diagnosis_table import COLUMNS, CONVERSIONS_LIMIT, Diagnosis
from perfkit.profiles.limits import limit_of
from perfkit.profiles.op_tables import slowest_cores
from perfkit.profiles.summary import KEYS, launches, summarise

# Conversions are reported from this share of their kernel's time, and gaps from this share of the capture.
CONVERSION_SHARE = 0.05
GAP_SHARE = 0.2
# A longer gap is not a launch cost: the program was doing something else.
PAUSE_US = 1e6
# The `model_id` of a kernel that is in no graph.
EAGER_MODEL_ID = 2**32 - 1

_CONVERSIONS = ("Cast", "Transpose", "TransposeD", "TransData", "aten::to", "aten::contiguous")
# With no types, a name ends in its type, as in aclnnInplaceCopy_CastAiCore_Cast and trans_Cast_10.
_CONVERSION_NAME = r"(?:.*_)?(?:Cast|TransposeD?|TransData)_?\d*"
_KERNEL_KEYS = ["capture", "device", "op"]
_DEVICE_KEYS = ["capture", "device", "origin"]

Finding = dict[str, Any]


def diagnose(
    kernels: pd.DataFrame, cores: pd.DataFrame, instructions: pd.DataFrame, source_lines: pd.DataFrame
) -> pd.DataFrame:
    work = launches(kernels)
    findings = [*_limits(kernels, cores), *_conversions(work), *_gaps(work), *_simulated(instructions)]
    if not findings and "code" in source_lines:
        findings = [_costliest_lines(source_lines)]
    if not findings:
        evidence = f"the capture holds {len(kernels)} placeholder task(s) and no kernel"
        advice = "Check that the profiled code ran on the device, and inside the captured range."
        findings = [{"limit": "no kernel ran", "evidence": evidence, "advice": advice, "origin": "profile"}]
    table = pd.DataFrame(findings, columns=COLUMNS).astype(
        {"calls": "Int64", "total_us": float, "share": float}
    )
    return Diagnosis(table.sort_values("total_us", ascending=False, kind="stable", ignore_index=True))


def kernel_rows(kernels: pd.DataFrame, cores: pd.DataFrame) -> pd.DataFrame:
    """Return the summary without impossible counters, plus each kernel that has only per-core tables."""
    is_impossible = impossible_counters(kernels)
    if is_impossible.any():
        kernels = kernels.assign(
            **{name: kernels[name].mask(is_impossible) for name in counter_names(kernels)}
        )
    groups = launches(kernels.assign(impossible_calls=is_impossible)).groupby(KEYS, dropna=False, sort=False)
    details = groups.agg({"impossible_calls": "sum", "output_shapes": "first", "output_dtypes": "first"})
    summary = summarise(kernels).merge(details.reset_index(), "left", on=KEYS)
    listed = set(summary[_KERNEL_KEYS].itertuples(index=False, name=None))
    extra = [
        dict(zip(_KERNEL_KEYS, kernel, strict=True))
        | {"origin": rows["origin"].iloc[0], **slowest_cores(rows)}
        for kernel, rows in _slowest_launches(cores).items()
        if kernel not in listed
    ]
    return pd.DataFrame([*summary.to_dict("records"), *extra]) if extra else summary


def _slowest_launches(cores: pd.DataFrame) -> dict[tuple[str, ...], pd.DataFrame]:
    """Return the per-core rows of each kernel's slowest launch."""
    if cores.empty:
        return {}
    kernels = cores.assign(op=cores["name"].fillna("unnamed kernel")).groupby(_KERNEL_KEYS)
    return {
        kernel: rows[rows["launch"] == rows.loc[rows["time_us"].fillna(0).idxmax(), "launch"]]
        for kernel, rows in kernels
    }


def _limits(kernels: pd.DataFrame, cores: pd.DataFrame) -> Iterator[Finding]:
    cores_of = _slowest_launches(cores)
    alone_shares = _shares_alone(kernels)
    for row in kernel_rows(kernels, cores).to_dict("records"):
        finding = row | limit_of(row, cores_of.get(tuple(row[key] for key in _KERNEL_KEYS)))._asdict()
        if finding["limit"] == "scheduling":
            finding["total_us"] = row["total_us"] * alone_shares.get(
                (row["capture"], row["device"], row["op"]), 1
            )
            finding["evidence"] += (
                f"; of its {row['total_us']:,.1f} µs, only the time with no kernel running counts"
            )
        yield finding


def _shares_alone(kernels: pd.DataFrame) -> dict[tuple[str, ...], float]:
    """Return the share of each scheduling operator's time in which nothing computes."""
    if not (kernels["role"] == "scheduling").any():
        return {}
    tasks = launches(kernels)[[*_KERNEL_KEYS, "role", "start_ns", "duration_us"]].dropna()
    shares = {}
    for device_key, rows in tasks.sort_values("start_ns").groupby(["capture", "device"]):
        compute = rows[rows["role"] == "compute"]
        compute_us = _busy_us(compute)
        for op, scheduling in rows[(rows["role"] == "scheduling") & (rows["duration_us"] > 0)].groupby("op"):
            both = pd.concat([compute, scheduling]).sort_values("start_ns", kind="stable")
            shares[(*device_key, op)] = max(0, _busy_us(both) - compute_us) / scheduling["duration_us"].sum()
    return shares


def _gaps_and_span_us(rows: pd.DataFrame) -> tuple[np.ndarray, float]:
    """Return the idle time before each task but the first, and the whole span, of tasks in order of start."""
    starts_us = (rows["start_ns"] - rows["start_ns"].iloc[0]).to_numpy(float) / 1e3
    busy_until_us = np.maximum.accumulate(starts_us + rows["duration_us"].to_numpy())
    return (starts_us[1:] - busy_until_us[:-1]).clip(min=0), busy_until_us[-1]


def _busy_us(rows: pd.DataFrame) -> float:
    if rows.empty:
        return 0
    gaps_us, span_us = _gaps_and_span_us(rows)
    return float(span_us - gaps_us.sum())


def _conversions(work: pd.DataFrame) -> Iterator[Finding]:
    """Yield the time of casts and transposes. Each counts for the longer of the kernels next to it."""
    work = work[work["role"] == "compute"].dropna(subset="start_ns").sort_values("start_ns")
    names = pd.Series(work["op"].dropna().unique(), dtype="string")
    is_conversion = work["op"].isin(names[names.isin(_CONVERSIONS) | names.str.fullmatch(_CONVERSION_NAME)])
    main = work[["op", "duration_us"]].mask(is_conversion, axis=0)
    streams = main.groupby([work["capture"], work["device"], work["stream"]], dropna=False)
    before, after = streams.ffill(), streams.bfill()
    main_op = after["op"].where(
        after["duration_us"].fillna(0) >= before["duration_us"].fillna(0), before["op"]
    )
    totals_us = work.groupby([*_DEVICE_KEYS, "op"])["duration_us"].sum()
    groups = work[is_conversion].groupby([*_DEVICE_KEYS, main_op[is_conversion].rename("main_op")])
    for (*device_key, op), conversions in groups:
        spent_us = conversions["duration_us"].sum()
        main_us = totals_us[(*device_key, op)]
        if spent_us >= CONVERSION_SHARE * main_us:
            kinds = ", ".join(conversions["op"].value_counts().index[:3])
            evidence = f"{kinds} next to it take {spent_us:,.1f} µs, against its own {main_us:,.1f} µs"
            if len(by_shape_us := conversions.groupby("input_shapes")["duration_us"].sum()):
                evidence += f"; the costliest converts the shape {by_shape_us.idxmax()}"
            yield dict(zip(_DEVICE_KEYS, device_key, strict=True)) | {
                "op": op,
                "calls": len(conversions),
                "total_us": spent_us,
                "share": spent_us / totals_us[tuple(device_key)].sum(),
                "limit": CONVERSIONS_LIMIT,
                "evidence": evidence,
                "advice": "Keep its tensors in the dtype and layout that it takes, or convert them once.",
            }


def _gaps(work: pd.DataFrame) -> Iterator[Finding]:
    """Yield the time in which no stream of a device runs anything."""
    tasks = work.filter([*_DEVICE_KEYS, "name", "start_ns", "duration_us", "model_id"]).dropna(
        subset=["start_ns", "duration_us"]
    )
    for device_key, rows in tasks.sort_values("start_ns").groupby(_DEVICE_KEYS):
        gaps_us, span_us = _gaps_and_span_us(rows)
        span_us -= gaps_us[gaps_us > PAUSE_US].sum()
        gaps_us[gaps_us > PAUSE_US] = 0
        if gaps_us.sum() > GAP_SHARE * span_us:
            evidence = (
                f"nothing runs for {gaps_us.sum() / span_us:.0%} of {span_us:,.0f} µs; the longest gap is "
                f"{gaps_us.max():,.1f} µs, before {rows['name'].iloc[gaps_us.argmax() + 1]}"
            )
            yield dict(zip(_DEVICE_KEYS, device_key, strict=True)) | {
                "calls": np.count_nonzero(gaps_us),
                "total_us": gaps_us.sum(),
                "limit": "launch gaps",
                "evidence": evidence,
                "advice": _gap_advice(rows),
            }


def _gap_advice(rows: pd.DataFrame) -> str:
    if (
        "model_id" in rows
        and (pd.to_numeric(rows["model_id"], errors="coerce") < EAGER_MODEL_ID).mean() > 0.5
    ):
        return "Most kernels already run in a graph: look at what the host does between replays."
    return "The device waits for the host: remove synchronisations, fuse operators, or use graph mode."


def _costliest_lines(source_lines: pd.DataFrame) -> Finding:
    cycles = source_lines.groupby("code")["cycles"].sum().nlargest(3)
    lines = ", ".join(f"{code} {count:,}" for code, count in cycles.items())
    return {
        "capture": next(iter(source_lines["capture"]), None),
        "limit": "unknown",
        "evidence": f"simulated cycles by source line: {lines or 'none, as in a kernel built without -g'}",
        "advice": "Pass the simulator's whole folder: its *_instr_exe.csv files show the pipes.",
        "origin": "simulated",
    }


def _simulated(instructions: pd.DataFrame) -> Iterator[Finding]:
    if instructions.empty:
        return
    for capture, rows in instructions.groupby("capture"):
        core = rows.groupby("core")["cycles"].sum().idxmax()
        cycles = rows[rows["core"] == core].groupby("pipe")["cycles"].sum().sort_values(ascending=False)
        shares = ", ".join(f"{pipe} {count / cycles.sum():.0%}" for pipe, count in cycles.head(3).items())
        yield {
            "capture": capture,
            "limit": "unknown",
            "evidence": f"simulated instruction cycles on the busiest core, {core}: {shares}",
            "advice": "Cycles overlap and include waiting, so they show no limit. Run msprof op on a device.",
            "origin": "simulated",
        }
