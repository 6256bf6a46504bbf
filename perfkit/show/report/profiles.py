"""The report of a profile."""

import dataclasses
import os
from functools import partial

import pandas as pd

from perfkit.display import text
from perfkit.profiles.columns import COMMUNICATION
from perfkit.profiles.profile import Profile
from perfkit.profiles.summary import summarise
from perfkit.show import findings, plot
from perfkit.show.report.parts import Block, Code, Figure, Part, Table, count
from perfkit.show.report.privacy import Mask

MOST_TIMELINE_KERNELS = 20_000


def profile_part(given: Profile, source: object, mask: Mask) -> Part:
    profile = Profile(**{name: mask.table(table) for name, table in vars(given).items()})
    tables = [table.reindex(columns=["capture", "device", "origin"]) for table in vars(profile).values()]
    captures = pd.concat(tables).drop_duplicates()
    # The headline and the shares have one total. `profile.summary()` leaves out a database's collectives.
    summary = summarise(profile.tasks)
    total_us = summary["total_us"].sum()
    summary["share"] = summary["total_us"] / total_us
    collectives = summary.loc[summary["core"].isin([COMMUNICATION]), "calls"].sum()
    devices = list(captures["device"].dropna().unique())
    finding = list(findings.diagnosis(profile, top=4).splitlines())
    if summary["total_us"].notna().any():
        totals = summary.groupby("op")["total_us"].sum()
        tasks = count(summary["calls"].sum() - collectives, "kernel")
        if collectives:
            tasks += f" and {count(collectives, 'collective')}"
        finding.insert(
            0,
            f"{totals.idxmax()} takes the most time: {text(totals.max())} of {text(total_us)} µs, summed "
            f"over {tasks} in {count(summary['capture'].nunique(), 'capture')}."
            + (" Collectives can run at the same time as kernels." if collectives else ""),
        )
    other_devices = [device for device in devices if not device.startswith("npu")]
    if other_devices and len(summary):
        finding.append("These times are not from an NPU.")
    figures = []
    kernels = profile.kernels
    if any(table.filter(like="_ratio").notna().any(axis=None) for table in (kernels, profile.cores)):
        figures.append(
            Figure("How busy each pipe is in the costliest kernels.", partial(plot.pipes, profile))
        )
    if len(profile.cores):
        figures.append(Figure("Each core's time in the slowest launch.", partial(plot.core_balance, profile)))
    if kernels["start_ns"].notna().any():
        first = dataclasses.replace(profile, kernels=kernels.head(MOST_TIMELINE_KERNELS))
        subject = (
            f"The first {MOST_TIMELINE_KERNELS:,} kernels" if len(first.kernels) < len(kernels) else "Kernels"
        )
        figures.append(Figure(f"{subject} over time, in one capture.", partial(plot.timeline, first)))
    shown = ["op", "input_shapes", "calls", "total_us", "median_us", "share"]
    if summary["capture"].nunique() > 1:
        shown.insert(0, "capture")
    listed: list[Block] = [Table("kernels", summary, summary[shown])] if len(summary) else []
    if total_us:
        listed.insert(0, f"Each share is of the total of {text(total_us)} µs.")
    diagnosis = profile.diagnose()
    listed.append(Table("diagnosis", diagnosis, diagnosis[["op", "total_us", "limit", "evidence"]], 10))
    kind = "SYNTHETIC profile, not measured" if "synthetic" in set(captures["origin"]) else "Profile"
    return Part(
        f"{kind} on {', '.join(devices)}" if devices else kind,
        finding,
        figures,
        listed,
        ["A profile holds no results to check."],
        environment=[Table("captures", captures)] if len(captures) else [],
        code=[_profile_code(source, mask, other_devices if len(summary) else [])],
    )


def _profile_code(source: object, mask: Mask, live_devices: list[str]) -> Code:
    read = "profile = pk.read_profile('.')  # Run this in the folder that holds the capture."
    if isinstance(source, str | os.PathLike):
        shown = mask.text(os.fspath(source))
        if os.path.expanduser(shown) == os.path.expanduser(source):  # noqa: PTH111
            read = f"profile = pk.read_profile({shown!r})"
    elif live_devices:
        read = f"with pk.profile({live_devices[0]!r}) as profile:\n    pass  # Your code here."
    return Code(f"import perfkit as pk\n\n{read}\nprint(profile.summary())\nprint(profile.diagnose())")
